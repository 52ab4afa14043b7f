"""Plays and scores groups of episodes, spread over the processes. Every process ends up with all of them."""

import logging
import math
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Protocol

from transformers import PreTrainedModel, PreTrainedTokenizerBase

from rlhf.config.schema.limits import MAX_FRUITLESS_REFILLS, check_evaluation_size
from rlhf.config.schema.rollout import SamplingConfig
from rlhf.config.schema.stages import TrainConfig
from rlhf.data.prompts import PromptSet
from rlhf.errors import UserError
from rlhf.rewards.base import printable
from rlhf.rewards.manager import RewardManager, Scoring, fill_from_batch
from rlhf.rollout.episode import Attempt, EpisodeRunner
from rlhf.rollout.prompts import Prompts
from rlhf.rollout.records import rollout_metrics, scores_differ
from rlhf.rollout.scheduler import EpisodeScheduler
from rlhf.runtime.distributed.processes import Processes
from rlhf.runtime.out_of_memory import Phases
from rlhf.runtime.runtime import Runtime
from rlhf.runtime.seeds import derive_seed
from rlhf.sampling.base import Sampler, SamplingParams
from rlhf.types import Episode, Group, Metrics, Prompt, RewardFunction, Score, ScoredGroups

SEEDS = 2**31  # Any library takes a seed below this.


def sampling_settings(
    config: SamplingConfig, temperature: float, model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase
) -> SamplingParams:
    return replace(SamplingParams.from_config(config, model, tokenizer), temperature=temperature)


@dataclass(frozen=True)
class Rollout:
    """Sampled groups whose scoring is under way."""

    groups: list[Group]
    await_scores: Callable[[], ScoredGroups]
    """Every process must call this together, once."""
    metrics: Metrics = field(default_factory=dict)
    scoring: Scoring | None = None
    """This process's share of it."""


class Collector:
    def __init__(
        self, sampler: Sampler, player: EpisodeRunner, rewards: RewardManager, processes: Processes, seed: int
    ) -> None:
        self.sampler = sampler
        self.player, self.rewards = player, rewards
        self.processes, self.seed = processes, seed
        self._failures = FailureMonitor(processes)

    def sample(
        self,
        prompts: Sequence[Prompt],
        samples: int,
        sampling: SamplingParams,
        *,
        stream: str,
        step: int,
        first_draw: int = 0,
        is_scored: bool = True,
    ) -> Rollout:
        """`stream` and `step` pick the random numbers. Nothing about the processes does, nor any tool's speed."""
        by_draw = dict(enumerate(prompts, start=first_draw))
        seeds = {draw: self._environment_seed(stream, step, draw) for draw in by_draw}
        keeps_instances = is_scored and self.rewards.reads_environments
        attempts: dict[int, list[Attempt]] = {}
        for draw in list(by_draw)[self.processes.rank :: self.processes.count]:
            keys = [derive_seed(self.seed, stream, step, draw, sample) for sample in range(samples)]
            attempts[draw] = self.player.attempts(
                by_draw[draw], keys, seeds[draw], sampling, keeps_instances, is_held_out=stream == "eval"
            )

        def group_of(draw: int) -> Group:
            episodes = [played[draw][sample] for sample in range(samples)]
            return Group(draw, by_draw[draw], episodes, seeds[draw] if self.player.is_seeded else None)

        scoring, interleaver = self.rewards.begin(step), EpisodeScheduler(self.sampler)
        places = [(draw, sample) for draw in attempts for sample in range(samples)]
        played: dict[int, dict[int, Episode]] = defaultdict(dict)

        def play() -> None:
            for index, episode in interleaver.play([attempts[draw][sample].steps for draw, sample in places]):
                draw, sample = places[index]
                played[draw][sample] = episode
                if is_scored and len(played[draw]) == samples:
                    scoring.add(group_of(draw), [attempt.instance for attempt in attempts[draw]])
            if is_scored:
                scoring.close()

        self.processes.on_each(play)

        own = {draw: {sample: one.with_arrays() for sample, one in group.items()} for draw, group in played.items()}
        shares, env_seconds = zip(*self.processes.gather((own, interleaver.env_seconds)), strict=True)
        for share in shares:
            played |= share
        groups = [group_of(draw) for draw in by_draw]
        self._failures.observe([episode for group in groups for episode in group.episodes], step)
        metrics = {"time/env": max(env_seconds)} if any(env_seconds) else {}
        held = [attempts[draw][sample] for draw, sample in places]
        return Rollout(groups, partial(self._await_scores, groups, scoring, held), metrics, scoring)

    def score(self, groups: list[Group], step: int) -> Rollout:
        """Starts to score groups that were sampled earlier."""
        scoring = self.rewards.begin(step)
        for group in groups[self.processes.rank :: self.processes.count]:
            scoring.add(group)
        scoring.close()
        return Rollout(groups, partial(self._await_scores, groups, scoring, []), scoring=scoring)

    def _environment_seed(self, stream: str, step: int, draw: int) -> int:
        run_seed = 0 if stream == "eval" else self.seed  # Every seed is evaluated on the same tasks.
        return derive_seed(run_seed, "env", stream, step, draw) % SEEDS

    def _await_scores(self, groups: list[Group], scoring: Scoring, attempts: list[Attempt]) -> ScoredGroups:
        by_draw = gather_scores(scoring.result, self.rewards.check_batch, self.processes)
        for attempt in attempts:
            attempt.release()
        return [(group, by_draw[group.draw]) for group in groups]


def gather_scores(
    own: Callable[[], dict[int, list[Score]]], check: Callable[[list[Score]], None], processes: Processes
) -> dict[int, list[Score]]:
    """All processes' scores, by draw. If one fails to score, or its `check` of them fails, they all raise."""
    by_draw: dict[int, list[Score]] = {}
    for share in processes.gather(processes.on_each(own)):
        by_draw |= share
    processes.on_each(lambda: check([score for scores in by_draw.values() for score in scores]))
    return fill_from_batch(by_draw)


logger = logging.getLogger(__name__)

HOPELESS_SHARE = 0.9
FEWEST_JUDGED = 32
"""A smaller batch is judged along with the episodes before it, since one bad seed fails a whole group."""
MOST_SHOWN = 3


class FailureMonitor:
    def __init__(self, processes: Processes) -> None:
        self._processes = processes
        self._recent: list[str | None] = []
        self._tool_faults: list[str | None] = []
        self._shown: set[str] = set()

    def observe(self, episodes: Sequence[Episode], step: int) -> None:
        """Takes the episodes of all processes, so that they all stop together."""
        judged = max(len(episodes), FEWEST_JUDGED)
        self._recent = [*self._recent, *(episode.failure for episode in episodes)][-judged:]
        failures = [failure for failure in self._recent if failure]
        # A run that has just resumed remembers few episodes, and would meet the same bad seed at every try.
        can_judge = step <= 1 or len(self._recent) >= FEWEST_JUDGED
        if can_judge and failures and len(failures) >= HOPELESS_SHARE * len(self._recent):
            count = f"{len(failures)} of the last {len(self._recent)} episodes"
            self._processes.raise_on_all(UserError(f"The environment failed in {count}. The first: {failures[0]}"))

        self._tool_faults = [*self._tool_faults, *(episode.tool_fault for episode in episodes)][-judged:]
        faults = [fault for fault in self._tool_faults if fault]
        if len(faults) >= HOPELESS_SHARE * judged:
            self._processes.raise_on_all(
                UserError(
                    f"Every call failed in {len(faults)} of the last {judged} episodes. If the model is to learn from "
                    f"an error, have the tool return it as text. The first: {printable(faults[0])}"
                )
            )

        for failure in failures if self._processes.is_main else ():
            if failure not in self._shown and len(self._shown) < MOST_SHOWN:
                self._shown.add(failure)
                logger.warning("An episode failed, and episode/env_errors counts it: %s", printable(failure))


@dataclass(frozen=True)
class RolloutRequest:
    """Asks for the batch that a step trains on."""

    step: int
    """It picks the random numbers, and is the step that rewards are told."""
    version: int
    """The weights that sample it are those after this step."""
    cursor: int
    """The place of its first prompt in the data."""
    is_scored: bool
    """False past the run's last step, where the batch is only kept in case the run is continued."""


@dataclass(frozen=True)
class RolloutBatch:
    """A batch that waits for its step."""

    order: RolloutRequest
    next_cursor: int
    groups: list[Group]
    scores: list[list[Score]] | None
    """For each group, if they had to be known at once: to choose refills, or while the environments were alive."""
    metrics: Metrics
    seconds: Metrics
    """How long its phases took."""

    @property
    def is_being_scored(self) -> bool:
        return self.scores is None and self.order.is_scored


class Producer(Protocol):
    """Here or in other processes. It samples one batch at a time, and every trainer calls it together."""

    def start(self, order: RolloutRequest) -> Callable[[], RolloutBatch]:
        """Takes the current weights. The result waits for the episodes, and must be called before the next `start`."""

    def start_scoring(self, batch: RolloutBatch) -> None:
        """For a batch from a checkpoint."""

    def await_scores(self, batch: RolloutBatch) -> ScoredGroups:
        """Once for each batch that is being scored, in the order of their steps."""

    def evaluate(self, prompts: Sequence[Prompt]) -> ScoredGroups:
        """With the current weights. It too samples, so no batch may be under way."""


def planned_steps(config: TrainConfig, prompts: PromptSet) -> int:
    return config.train.steps or math.ceil(len(prompts) / config.rollout.prompts_per_step)


def open_rewards(
    config: TrainConfig, prompts: Prompts, runtime: Runtime, functions: Mapping[str, RewardFunction] | None
) -> RewardManager:
    return RewardManager(
        config.reward,
        config.score,
        max_new_tokens=config.rollout.max_new_tokens,
        total_steps=planned_steps(config, prompts.training),
        columns=prompts.training.columns,
        tokenizer=prompts.tokenizer,
        runtime=runtime,
        functions=dict(functions or {}),
    )


class LocalProducer:
    def __init__(self, config: TrainConfig, collector: Collector, sampling: SamplingParams, prompts: PromptSet) -> None:
        self._config, self._collector, self._sampling, self._prompts = config, collector, sampling, prompts
        self.being_scored: dict[int, Rollout] = {}
        """By step."""

    def start(self, order: RolloutRequest) -> Callable[[], RolloutBatch]:
        settings, phases, cursor = self._config.rollout, Phases(), order.cursor
        needs_scores_now = settings.max_refills > 0 or self._collector.rewards.reads_environments

        def sample_next_prompts(first_draw: int) -> Rollout:
            nonlocal cursor
            prompts = self._prompts.draw(cursor, settings.prompts_per_step)
            cursor += len(prompts)
            return self._collector.sample(
                prompts,
                settings.group_size,
                self._sampling,
                stream="train",
                step=order.step,
                first_draw=first_draw,
                is_scored=order.is_scored or needs_scores_now,
            )

        rollout = sample_with_refills(sample_next_prompts, settings.max_refills, phases)
        scores = None
        if needs_scores_now:
            with phases("reward"):
                scores = [group_scores for _, group_scores in rollout.await_scores()]
        batch = RolloutBatch(order, cursor, rollout.groups, scores, rollout.metrics, dict(phases.seconds))
        if batch.is_being_scored:
            self.being_scored[order.step] = rollout
        return lambda: batch

    def start_scoring(self, batch: RolloutBatch) -> None:
        self.being_scored[batch.order.step] = self._collector.score(batch.groups, batch.order.step)

    def await_scores(self, batch: RolloutBatch) -> ScoredGroups:
        return self.being_scored.pop(batch.order.step).await_scores()

    def evaluate(self, prompts: Sequence[Prompt]) -> ScoredGroups:
        """Every evaluation uses the same random numbers, so that a change in its figure is the model's."""
        settings, sampling = self._config.eval, self._sampling
        check_evaluation_size(len(prompts), settings.samples)
        if settings.temperature is not None:
            sampling = replace(sampling, temperature=settings.temperature)
        return self._collector.sample(prompts, settings.samples, sampling, stream="eval", step=0).await_scores()


FAULT_METRICS = ("episode/env_errors", "tools/calls", "tools/errors")


def sample_with_refills(sample: Callable[[int], Rollout], max_refills: int, phases: Phases) -> Rollout:
    """`sample` takes the number of its first draw, and samples one step's worth of prompts."""
    with phases("rollout"):
        first = sample(0)
    if not max_refills:
        return replace(first, metrics=first.metrics | _speed(first.groups, phases))

    wanted, refills, seconds = len(first.groups), 0, Counter(first.metrics)
    with phases("reward"):
        drawn: ScoredGroups = first.await_scores()
    while refills < max_refills and _wants_more(drawn, wanted):
        refills += 1
        with phases("rollout"):
            more = sample(refills * wanted)
        seconds.update(more.metrics)
        with phases("reward"):
            drawn += more.await_scores()

    metrics = dict(seconds) | _speed([group for group, _ in drawn], phases) | {"batch/refills": refills}
    of_all = rollout_metrics(drawn)
    if "reward/mean" in of_all:
        metrics["batch/drawn_reward"] = of_all["reward/mean"]
    # A group that fails is one that gets replaced, so the kept ones would hide the faults.
    metrics |= {name: of_all[name] for name in FAULT_METRICS if name in of_all}
    kept = sorted(drawn, key=lambda pair: not scores_differ(pair[1]))[:wanted]
    return Rollout([group for group, _ in kept], lambda: kept, metrics)


def _wants_more(drawn: ScoredGroups, wanted: int) -> bool:
    """Where no group's scores ever differ, a `max_refills` that stands for no limit must not keep the step going."""
    is_mixed = [scores_differ(scores) for _, scores in drawn]
    is_hopeless = len(drawn) > MAX_FRUITLESS_REFILLS * wanted and not any(is_mixed[-MAX_FRUITLESS_REFILLS * wanted :])
    return sum(is_mixed) < wanted and not is_hopeless


def _speed(groups: list[Group], phases: Phases) -> Metrics:
    tokens = sum(episode.length for group in groups for episode in group.episodes)
    return {"speed/sampled_tokens_per_second": tokens / phases.seconds["time/rollout"]}
