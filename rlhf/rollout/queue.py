"""The batches that are sampled ahead of their steps, under `rollout.lag`.

At the start of step t the weights are those after step t-1, and they sample the batch of step t+lag. So no old weights
are kept, and the age of a batch never depends on how fast anything ran.
"""

import logging
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace

from rlhf.data.prompts import PromptSet
from rlhf.errors import TrainingError, UserError
from rlhf.rollout.worker import Producer, RolloutBatch, RolloutRequest
from rlhf.runtime.distributed.processes import Processes
from rlhf.runtime.out_of_memory import Phases
from rlhf.types import Completion, Episode, Group, Prompt, Record, Score, ScoredGroups, Turn

logger = logging.getLogger(__name__)


class RolloutQueue:
    """Every trainer calls its methods together."""

    def __init__(self, producer: Producer, lag: int, last_step: int, prompts: PromptSet, processes: Processes) -> None:
        self._producer, self._lag, self._last_step = producer, lag, last_step
        self._prompts, self._processes = prompts, processes
        self._batches: deque[RolloutBatch] = deque()
        """Of consecutive steps. A step's own stays until the next begins, since a step that fails is taken again."""
        self._under_way: tuple[RolloutRequest, Callable[[], RolloutBatch]] | None = None
        self._lost_step: int | None = None
        """Of a batch whose sampling failed, and which the same weights will not sample again."""
        self._failure: Exception | None = None
        """Of such a batch, if it showed while a checkpoint was written. The next step raises it."""

    def take(self, step: int, cursor: int, phases: Phases) -> RolloutBatch:
        """The step's batch, once that of step + lag has been ordered. The step's prompts start at `cursor`."""
        if self._failure:
            self._processes.raise_on_all(self._failure)
        while self._batches and self._batches[0].order.step < step:
            self._batches.popleft()
        start = time.perf_counter()
        self._receive()
        waited = time.perf_counter() - start

        while len(self._batches) <= self._lag and not self._lost_step:
            ahead = step + len(self._batches)
            first_prompt = self._batches[-1].next_cursor if self._batches else cursor
            order = RolloutRequest(ahead, step - 1, first_prompt, is_scored=ahead <= self._last_step)
            with self._forgiving_past_the_end(order):
                self._under_way = order, self._producer.start(order)
            if self._lag and ahead == step + self._lag:
                break  # This one is sampled while the step trains.
            start = time.perf_counter()
            self._receive()
            waited += time.perf_counter() - start

        batch = self._batches[0]
        phases.seconds.update(batch.seconds | {"time/wait": waited})
        return batch

    def await_scores(self, batch: RolloutBatch, phases: Phases) -> ScoredGroups:
        if batch.scores is not None:
            return list(zip(batch.groups, batch.scores, strict=True))
        with phases("wait"), phases("reward"):
            return self._producer.await_scores(batch)

    def evaluate(self, prompts: Sequence[Prompt]) -> ScoredGroups:
        self._receive()
        return self._producer.evaluate(prompts)

    def in_flight(self, step: int) -> list[Record]:
        """What a checkpoint after this step has to hold: the batches that earlier weights sampled for later steps.

        One whose sampling failed is left out. A run that goes on from here samples it with the newer weights.
        """
        wanted = range(step + 1, step + self._lag + 1)
        if self._under_way and self._under_way[0].step in wanted:
            try:
                self._receive()
            except (UserError, TrainingError) as error:
                self._failure = error
        return [to_record(batch) for batch in self._batches if batch.order.step in wanted]

    def restore(self, records: list[Record]) -> None:
        for record in records:
            batch = from_record(record, self._prompts)
            batch = replace(batch, order=replace(batch.order, is_scored=batch.order.step <= self._last_step))
            self._batches.append(batch)
            if batch.is_being_scored:
                self._producer.start_scoring(batch)

    def _receive(self) -> None:
        if not self._under_way:
            return
        (order, wait), self._under_way = self._under_way, None
        with self._forgiving_past_the_end(order):
            try:
                self._batches.append(wait())
            except Exception:
                self._lost_step = order.step
                raise

    @contextmanager
    def _forgiving_past_the_end(self, order: RolloutRequest) -> Iterator[None]:
        """A batch that no step will train on must not keep the run from finishing."""
        try:
            yield
        except (UserError, TrainingError) as error:
            if order.step <= self._last_step or not self._processes.all_raised(error):
                raise
            self._lost_step = order.step
            logger.warning("If this run is continued, step %d will be sampled by newer weights. %s", order.step, error)


def to_record(batch: RolloutBatch) -> Record:
    groups = [
        {"draw": group.draw, "seed": group.seed, "episodes": [_episode_record(one) for one in group.episodes]}
        for group in batch.groups
    ]
    scores = None if batch.scores is None else [[vars(score) for score in scores] for scores in batch.scores]
    return vars(batch) | {"order": vars(batch.order), "groups": groups, "scores": scores}


def from_record(record: Record, prompts: PromptSet) -> RolloutBatch:
    order = RolloutRequest(**record["order"])
    groups = []
    for group in record["groups"]:
        [prompt] = prompts.draw(order.cursor + group["draw"], 1)
        episodes = [_episode(episode, prompt) for episode in group["episodes"]]
        groups.append(Group(group["draw"], prompt, episodes, group["seed"]))
    scores = record["scores"] and [[Score(**score) for score in scores] for scores in record["scores"]]
    return RolloutBatch(order, record["next_cursor"], groups, scores, record["metrics"], record["seconds"])


def _episode_record(episode: Episode) -> Record:
    turns = [vars(turn) | {"completion": _completion_record(turn.completion)} for turn in episode.turns]
    # Only an environment changes the group's prompt.
    changes = {name: value for name, value in vars(episode.prompt).items() if name != "columns"}
    return vars(episode) | {"prompt": changes if episode.has_environment else {}, "turns": turns}


def _completion_record(completion: Completion) -> Record:
    return vars(completion) | {"ids": list(completion.ids), "logprobs": list(completion.logprobs)}


def _episode(record: Record, prompt: Prompt) -> Episode:
    turns = [Turn(**turn | {"completion": Completion(**turn["completion"])}) for turn in record["turns"]]
    fields: Record = record | {"prompt": replace(prompt, **record["prompt"]), "turns": turns}
    return Episode(**fields)
