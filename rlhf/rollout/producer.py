"""Makes the batches that steps train on: samples each with the current weights, and scores it in the background."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Protocol

from rlhf.config.schema.limits import check_evaluation_size
from rlhf.config.schema.stages import TrainConfig
from rlhf.data.prompts import PromptSet
from rlhf.rewards.combine import Rewards
from rlhf.rollout.collector import Collector, Rollout
from rlhf.rollout.prompts import Prompts
from rlhf.rollout.refills import sample_with_refills
from rlhf.runtime.out_of_memory import Phases
from rlhf.runtime.runtime import Runtime
from rlhf.sampling.base import Sampling
from rlhf.types import Group, Metrics, Prompt, RewardFunction, Score, ScoredGroups


@dataclass(frozen=True)
class Order:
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
class Sampled:
    """A batch that waits for its step."""

    order: Order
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

    def start(self, order: Order) -> Callable[[], Sampled]:
        """Takes the current weights. The result waits for the episodes, and must be called before the next `start`."""

    def start_scoring(self, batch: Sampled) -> None:
        """For a batch from a checkpoint."""

    def await_scores(self, batch: Sampled) -> ScoredGroups:
        """Once for each batch that is being scored, in the order of their steps."""

    def evaluate(self, prompts: Sequence[Prompt]) -> ScoredGroups:
        """With the current weights. It too samples, so no batch may be under way."""


def planned_steps(config: TrainConfig, prompts: PromptSet) -> int:
    return config.train.steps or math.ceil(len(prompts) / config.rollout.prompts_per_step)


def open_rewards(
    config: TrainConfig, prompts: Prompts, runtime: Runtime, functions: Mapping[str, RewardFunction] | None
) -> Rewards:
    return Rewards(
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
    def __init__(self, config: TrainConfig, collector: Collector, sampling: Sampling, prompts: PromptSet) -> None:
        self._config, self._collector, self._sampling, self._prompts = config, collector, sampling, prompts
        self.being_scored: dict[int, Rollout] = {}
        """By step."""

    def start(self, order: Order) -> Callable[[], Sampled]:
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
        batch = Sampled(order, cursor, rollout.groups, scores, rollout.metrics, dict(phases.seconds))
        if batch.is_being_scored:
            self.being_scored[order.step] = rollout
        return lambda: batch

    def start_scoring(self, batch: Sampled) -> None:
        self.being_scored[batch.order.step] = self._collector.score(batch.groups, batch.order.step)

    def await_scores(self, batch: Sampled) -> ScoredGroups:
        return self.being_scored.pop(batch.order.step).await_scores()

    def evaluate(self, prompts: Sequence[Prompt]) -> ScoredGroups:
        """Every evaluation uses the same random numbers, so that a change in its figure is the model's."""
        settings, sampling = self._config.eval, self._sampling
        check_evaluation_size(len(prompts), settings.samples)
        if settings.temperature is not None:
            sampling = replace(sampling, drawing=sampling.drawing._replace(temperature=settings.temperature))
        return self._collector.sample(prompts, settings.samples, sampling, stream="eval", step=0).await_scores()
