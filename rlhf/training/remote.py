"""A process that only samples and scores, under `rollout.processes`. It answers the trainers' calls one at a time."""

import threading
import traceback
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from functools import partial
from queue import SimpleQueue
from typing import Concatenate, ParamSpec, Self, TypeVar, cast

import torch
from torch import nn

from rlhf.config.schema.stages import TrainConfig
from rlhf.errors import Interrupted, TrainingError, UserError
from rlhf.memory.plan import plan_sampler_memory
from rlhf.models.layers import norm_formula
from rlhf.models.loading.source import Source
from rlhf.models.policy import Policy
from rlhf.rewards.manager import Scoring
from rlhf.rollout.episode import EpisodeRunner
from rlhf.rollout.prompts import Prompts
from rlhf.rollout.worker import (
    Collector,
    LocalProducer,
    RolloutBatch,
    RolloutRequest,
    gather_scores,
    open_rewards,
    sampling_settings,
)
from rlhf.runs.logs import Run
from rlhf.runtime.allocator import spare_small_blocks
from rlhf.runtime.distributed.failures import outlive, unless_a_sampler_is_lost
from rlhf.runtime.distributed.groups import Bucket, ProcessGroups, plan_buckets
from rlhf.runtime.optimizer import Learner
from rlhf.runtime.out_of_memory import Phases
from rlhf.runtime.runtime import Runtime
from rlhf.runtime.signals import StopRequest, pass_on
from rlhf.sampling.selection import build_sampler
from rlhf.training.objective import require_same_inputs
from rlhf.training.rl.models import load_policy
from rlhf.training.setup import make_trainable, weight_dtype
from rlhf.types import Prompt, RewardFunction, Score, ScoredGroups


@dataclass(frozen=True)
class RemoteCall:
    """Of one of `SamplerProcess`'s methods."""

    method: Callable[..., object]
    arguments: tuple[object, ...]
    has_weights: bool
    """Whether new weights follow this message."""


@dataclass(frozen=True)
class RemoteReply:
    value: object = None
    error: Exception | None = None
    stop_reason: str | None = None
    """Of a signal, which may have reached only a sampler."""


@dataclass(frozen=True)
class LoadedWorker:
    sampler_name: str
    fingerprints: list[dict[str, str]]
    """Each sampling process's."""
    buckets: list[Bucket]
    """How it wants the trained weights."""


@dataclass(frozen=True)
class EndOfRun:
    """The trainers' last message: how the run has ended for them, and so for all."""

    outcome: Run | Exception


class SamplerProcess:
    def __init__(
        self,
        config: TrainConfig,
        link: ProcessGroups,
        stack: ExitStack,
        read_prompts: Callable[[], Prompts],
        open_player: Callable[[Prompts, Runtime, ExitStack], EpisodeRunner],
        functions: Mapping[str, RewardFunction] | None,
    ) -> None:
        self._config, self._link, self._functions = config, link, functions
        self._read_prompts, self._open_player = read_prompts, open_player
        self._stack = stack
        self._stop = StopRequest()
        self._undelivered: SimpleQueue[Scoring | None] = SimpleQueue()

    def serve(self) -> Run:
        """Until the trainers end the run. Then it returns or raises as they do."""
        link = self._link
        # A daemon, so that it cannot keep a process alive that has failed.
        courier = threading.Thread(target=self._deliver_scores, name="rlhf-scores", daemon=True)
        courier.start()
        while isinstance(message := link.messages.broadcast(None), RemoteCall):
            link.messages.broadcast(self._answer(message), source=link.first_sampler)

        assert isinstance(message, EndOfRun)
        self._stack.close()  # It ends the scoring that no step will wait for.
        self._undelivered.put(None)
        courier.join()
        link.messages.gather(None)
        outlive(())
        if isinstance(message.outcome, Exception):
            raise message.outcome
        return message.outcome

    def open(self, dtype: torch.dtype) -> int:
        """Starts the environment and the rewards. Returns the tokens that the tools add to a prompt."""
        self._runtime = runtime = Runtime(self._config.train, self._link.team)
        runtime.dtype, runtime.sharded = dtype, False
        self._prompts = self._read_prompts()
        self._player = self._open_player(self._prompts, runtime, self._stack)
        plan_sampler_memory(self._config, runtime, self._prompts.training, self._player.tool_tokens)
        with Phases()("loading"):
            rewards = open_rewards(self._config, self._prompts, runtime, self._functions)
        self._rewards = self._stack.enter_context(rewards)
        return self._player.tool_tokens

    def load(self) -> LoadedWorker:
        """Loads the policy, in the precision that the run computes in."""
        config, runtime, prompts = self._config, self._runtime, self._prompts
        with Phases()("loading"):
            policy, fingerprint = load_policy(config, runtime.dtype, prompts)
            model = policy.model
            make_trainable(policy, config.model, config.seed, runtime, prompts.max_length(model.config))
            self._weights = _trained_weights(policy)
            self._buckets = plan_buckets(self._weights)
            sampler = build_sampler(policy, runtime, config.rollout)
        collector = Collector(sampler, self._player, self._rewards, runtime.processes, config.seed)
        sampling = sampling_settings(config.rollout, config.rollout.temperature, model, prompts.tokenizer)
        self._producer = LocalProducer(config, collector, sampling, prompts.training)
        for context in (runtime.tf32(), spare_small_blocks(), self._stop):
            self._stack.enter_context(context)
        fingerprints, source = {"data.train": prompts.training.fingerprint}, Source.of(config.model)
        # A starting adapter merges to other bits in another dtype. The trainers then send every weight anyway.
        if source.base() is source or weight_dtype(config.model, runtime) == runtime.dtype:
            fingerprints["model.name"] = fingerprint
        return LoadedWorker(
            sampler.name, runtime.processes.gather(fingerprints | self._rewards.fingerprints), self._buckets
        )

    def sample(self, order: RolloutRequest) -> RolloutBatch:
        batch = self._producer.start(order)()
        if batch.is_being_scored:
            self._hand_to_courier(order.step)
        return batch

    def start_scoring(self, batch: RolloutBatch) -> None:
        self._producer.start_scoring(batch)
        self._hand_to_courier(batch.order.step)

    def evaluate(self, prompts: Sequence[Prompt]) -> ScoredGroups:
        with Phases()("eval"):
            return self._producer.evaluate(prompts)

    def _answer(self, call: RemoteCall) -> RemoteReply:
        link = self._link
        if call.has_weights:
            link.receive_weights(self._weights, self._buckets, self._runtime.device)
        try:
            value = call.method(self, *call.arguments)
        except (UserError, TrainingError) as error:
            if not link.team.all_raised(error) and not link.whole_team_failed():
                raise
            return RemoteReply(error=error)
        return RemoteReply(value, stop_reason=next(filter(None, link.team.gather(self._stop.reason)), None))

    def _hand_to_courier(self, step: int) -> None:
        """A reward model runs first, on this thread, which alone uses the device."""
        scoring = self._producer.being_scored.pop(step).scoring
        assert scoring is not None
        with Phases()("reward"):
            self._link.team.on_each(scoring.run_foreground)
        self._undelivered.put(scoring)

    def _deliver_scores(self) -> None:
        """The trainers make the same call for each batch, when they need its scores."""
        while scoring := self._undelivered.get():
            try:
                gather_scores(partial(_scores_of, scoring), self._rewards.check_batch, self._link.scores)
            except (UserError, TrainingError):
                continue  # The trainers have it too, and it is theirs to end the run.


def _trained_weights(policy: Policy) -> dict[str, nn.Parameter]:
    """A fused norm reads its trained weight in float32. Rounded, it would sample otherwise than in a trainer."""
    for module in policy.modules():
        if norm_formula(module) and module.get_parameter("weight").requires_grad:
            module.float()
    return {name: weight for name, weight in policy.named_parameters() if weight.requires_grad}


def _scores_of(scoring: Scoring) -> dict[int, list[Score]]:
    """No error may end the thread, or the trainers would wait for it."""
    try:
        return scoring.result()
    except (UserError, TrainingError):
        raise
    except Exception as error:
        raise TrainingError(f"Scoring failed in a sampling process:\n{traceback.format_exc().rstrip()}") from error


P = ParamSpec("P")
T = TypeVar("T")


class RemoteWorker:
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

    def start(self, order: RolloutRequest) -> Callable[[], RolloutBatch]:
        reply = self._call(SamplerProcess.sample, order)

        def receive() -> RolloutBatch:
            batch = reply()
            self._undelivered += batch.is_being_scored
            return batch

        self._open_call = receive
        return receive

    def start_scoring(self, batch: RolloutBatch) -> None:
        self._call(SamplerProcess.start_scoring, batch)()
        self._undelivered += 1

    def await_scores(self, batch: RolloutBatch) -> ScoredGroups:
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
            self._with_samplers(lambda: link.messages.broadcast(RemoteCall(method, arguments, has_weights=True)))
            self._owes_weights = True
            link.send_weights(learner.parameters, self._buckets)
            self._owes_weights, self._sent_updates = False, learner.counts["updates"]
        else:
            self._with_samplers(lambda: link.messages.broadcast(RemoteCall(method, arguments, has_weights=False)))

        def receive() -> T:
            self._open_call = None
            reply = self._with_samplers(lambda: link.messages.broadcast(RemoteReply(), source=link.first_sampler))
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
        self._with_samplers(lambda: self._link.messages.broadcast(EndOfRun(outcome)))
        while self._undelivered:
            with suppress(UserError, TrainingError):
                self._receive_scores()
        self._with_samplers(lambda: self._link.messages.gather(None))
        outlive(())
