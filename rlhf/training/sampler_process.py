"""A process that only samples and scores, under `rollout.processes`. It answers the trainers' calls one at a time."""

import threading
import traceback
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from queue import SimpleQueue

import torch
from torch import nn

from rlhf.config.schema.stages import TrainConfig
from rlhf.errors import TrainingError, UserError
from rlhf.memory.plan import plan_sampler_memory
from rlhf.models.layers import norm_formula
from rlhf.models.loading.source import Source
from rlhf.models.policy import Policy
from rlhf.rewards.combine import Scoring
from rlhf.rollout.collector import Collector, gather_scores, sampling_settings
from rlhf.rollout.player import Player
from rlhf.rollout.producer import LocalProducer, Order, Sampled, open_rewards
from rlhf.rollout.prompts import Prompts
from rlhf.runs.logs import Run
from rlhf.runtime.allocator import spare_small_blocks
from rlhf.runtime.distributed.failures import outlive
from rlhf.runtime.distributed.groups import Bucket, ProcessGroups, plan_buckets
from rlhf.runtime.out_of_memory import Phases
from rlhf.runtime.runtime import Runtime
from rlhf.runtime.signals import StopRequest
from rlhf.sampling.selection import build_sampler
from rlhf.training.models import load_policy
from rlhf.training.setup import make_trainable, weight_dtype
from rlhf.types import Prompt, RewardFunction, Score, ScoredGroups


@dataclass(frozen=True)
class Call:
    """Of one of `SamplerProcess`'s methods."""

    method: Callable[..., object]
    arguments: tuple[object, ...]
    has_weights: bool
    """Whether new weights follow this message."""


@dataclass(frozen=True)
class Reply:
    value: object = None
    error: Exception | None = None
    stop_reason: str | None = None
    """Of a signal, which may have reached only a sampler."""


@dataclass(frozen=True)
class Loaded:
    sampler_name: str
    fingerprints: list[dict[str, str]]
    """Each sampling process's."""
    buckets: list[Bucket]
    """How it wants the trained weights."""


@dataclass(frozen=True)
class End:
    """The trainers' last message: how the run has ended for them, and so for all."""

    outcome: Run | Exception


class SamplerProcess:
    def __init__(
        self,
        config: TrainConfig,
        link: ProcessGroups,
        stack: ExitStack,
        read_prompts: Callable[[], Prompts],
        open_player: Callable[[Prompts, Runtime, ExitStack], Player],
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
        while isinstance(message := link.messages.broadcast(None), Call):
            link.messages.broadcast(self._answer(message), source=link.first_sampler)

        assert isinstance(message, End)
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

    def load(self) -> Loaded:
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
        return Loaded(sampler.name, runtime.processes.gather(fingerprints | self._rewards.fingerprints), self._buckets)

    def sample(self, order: Order) -> Sampled:
        batch = self._producer.start(order)()
        if batch.is_being_scored:
            self._hand_to_courier(order.step)
        return batch

    def start_scoring(self, batch: Sampled) -> None:
        self._producer.start_scoring(batch)
        self._hand_to_courier(batch.order.step)

    def evaluate(self, prompts: Sequence[Prompt]) -> ScoredGroups:
        with Phases()("eval"):
            return self._producer.evaluate(prompts)

    def _answer(self, call: Call) -> Reply:
        link = self._link
        if call.has_weights:
            link.receive_weights(self._weights, self._buckets, self._runtime.device)
        try:
            value = call.method(self, *call.arguments)
        except (UserError, TrainingError) as error:
            if not link.team.all_raised(error) and not link.whole_team_failed():
                raise
            return Reply(error=error)
        return Reply(value, stop_reason=next(filter(None, link.team.gather(self._stop.reason)), None))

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
