"""The trainers' side of `rollout.processes`: a producer whose work is done by the sampling processes."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Concatenate, ParamSpec, Self, TypeVar, cast

from rlhf.errors import Interrupted, TrainingError, UserError
from rlhf.rollout.collector import gather_scores
from rlhf.rollout.producer import Order, Sampled
from rlhf.runs.logs import Run
from rlhf.runtime.distributed.failures import outlive, unless_a_sampler_is_lost
from rlhf.runtime.distributed.groups import ProcessGroups
from rlhf.runtime.optimizer import Learner
from rlhf.runtime.runtime import Runtime
from rlhf.runtime.signals import pass_on
from rlhf.training.objective import require_same_inputs
from rlhf.training.sampler_process import Call, End, Reply, SamplerProcess
from rlhf.types import Prompt, Score, ScoredGroups

P = ParamSpec("P")
T = TypeVar("T")


class RemoteProducer:
    """Every trainer calls its methods together. At most one call to the samplers is open at a time."""

    def __init__(self, link: ProcessGroups) -> None:
        self._link = link
        self._open_call: Callable[[], object] | None = None
        self._undelivered = 0
        """The batches whose scores the samplers will send."""
        self._learner: Learner | None = None
        self._sent_updates: int | None = None
        """The optimiser steps behind the samplers' weights."""
        self._owes_weights = False
        """Whether the samplers are waiting for weights, and so hear no message."""

    def direct(self, train: Callable[[], Run]) -> Run:
        """Runs the trainers' part, and then has the samplers end as they have."""
        try:
            run = train()
        except (UserError, TrainingError, Interrupted) as error:
            if self._owes_weights:
                raise  # As any error of some ranks alone, it ends them all.
            team = self._link.team
            if isinstance(error, Interrupted) or team.all_raised(error) or self._link.whole_team_failed():
                self._end(error)
            raise
        self._end(run)
        return run

    def open(self, runtime: Runtime) -> Self:
        """Has the samplers start the environment and the rewards."""
        self.tool_tokens = self._call(SamplerProcess.open, runtime.dtype)()
        return self

    def start_loading(self) -> None:
        """The samplers load their policy while the trainers load theirs."""
        self._loaded = self._call(SamplerProcess.load)

    def follow(self, learner: Learner, fingerprints: dict[str, str]) -> tuple[str, dict[str, str]]:
        """From now on the samplers get this learner's weights. Returns their sampler's name and their fingerprints."""
        loaded = self._loaded()
        require_same_inputs([fingerprints, *loaded.fingerprints])
        self._learner, self._buckets = learner, loaded.buckets
        return loaded.sampler_name, loaded.fingerprints[0]

    def start(self, order: Order) -> Callable[[], Sampled]:
        reply = self._call(SamplerProcess.sample, order)

        def receive() -> Sampled:
            batch = reply()
            self._undelivered += batch.is_being_scored
            return batch

        self._open_call = receive
        return receive

    def start_scoring(self, batch: Sampled) -> None:
        self._call(SamplerProcess.start_scoring, batch)()
        self._undelivered += 1

    def await_scores(self, batch: Sampled) -> ScoredGroups:
        by_draw = self._receive_scores()
        return [(group, by_draw[group.draw]) for group in batch.groups]

    def evaluate(self, prompts: Sequence[Prompt]) -> ScoredGroups:
        return self._call(SamplerProcess.evaluate, prompts)()

    def _call(
        self, method: Callable[Concatenate[SamplerProcess, P], T], *arguments: P.args, **_: P.kwargs
    ) -> Callable[[], T]:
        """Sends the call, and the weights if they have changed. The result waits for the reply."""
        assert self._open_call is None
        link, learner = self._link, self._learner
        if learner and learner.counts["updates"] != self._sent_updates:
            self._with_samplers(lambda: link.messages.broadcast(Call(method, arguments, has_weights=True)))
            self._owes_weights = True
            link.send_weights(learner.parameters, self._buckets)
            self._owes_weights, self._sent_updates = False, learner.counts["updates"]
        else:
            self._with_samplers(lambda: link.messages.broadcast(Call(method, arguments, has_weights=False)))

        def receive() -> T:
            self._open_call = None
            reply = self._with_samplers(lambda: link.messages.broadcast(Reply(), source=link.first_sampler))
            if reply.error:
                link.team.raise_on_all(reply.error)
            if reply.stop_reason:
                pass_on(reply.stop_reason)
            return cast(T, reply.value)

        self._open_call = receive
        return receive

    def _receive_scores(self) -> dict[int, list[Score]]:
        self._undelivered -= 1
        return self._with_samplers(lambda: gather_scores(dict, lambda _: None, self._link.scores))

    def _with_samplers(self, collective: Callable[[], T]) -> T:
        """If a sampler is lost meanwhile, every trainer raises here, so that they can still save together."""
        return self._link.team.on_each(lambda: unless_a_sampler_is_lost(collective))

    def _end(self, outcome: Run | Exception) -> None:
        """Takes all that is still on its way, so that the next run of a study starts with nothing in the link."""
        if self._open_call:
            with suppress(UserError, TrainingError):
                self._open_call()
        self._with_samplers(lambda: self._link.messages.broadcast(End(outcome)))
        while self._undelivered:
            with suppress(UserError, TrainingError):
                self._receive_scores()
        self._with_samplers(lambda: self._link.messages.gather(None))
        outlive(())
