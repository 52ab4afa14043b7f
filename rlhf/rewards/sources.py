"""Builds the scorer for each kind of reward source."""

from __future__ import annotations

import functools
import itertools
from dataclasses import dataclass
from typing import TYPE_CHECKING

from rlhf.config.schema import rewards as kinds
from rlhf.errors import UserError
from rlhf.rewards import rules
from rlhf.rewards.base import Pending, Reward, RewardResult, Sample, read_one
from rlhf.rewards.function import FunctionReward
from rlhf.rewards.math.reward import MathReward
from rlhf.types import Group, RewardFunction

if TYPE_CHECKING:
    from rlhf.runtime.runtime import Runtime


@dataclass(frozen=True)
class RunFacts:
    """What sources need to know about the run."""

    max_new_tokens: int
    total_steps: int
    columns: list[str]
    runtime: Runtime | None
    has_instances: bool
    """Whether each episode has an instance of an environment's class."""


def build_scorer(name: str, config: kinds.RewardSource, function: RewardFunction | None, run: RunFacts) -> Reward:
    key = f"reward.{name}"
    if isinstance(config, kinds.MathSource | kinds.ExactSource) and "answer" not in run.columns:
        raise UserError(
            f"{key} compares with each prompt's answer, but no answer column was found. Set data.answer_column. "
            f"The data's other columns are: {', '.join(run.columns) or 'none'}."
        )
    match config:
        case kinds.FunctionSource():
            return FunctionReward(key, config, function, run.columns, run.total_steps, run.has_instances)
        case kinds.MathSource():
            return MathReward(key, config.require_stop, config.timeout)
        case kinds.ExactSource():
            return rules.RuleScorer(functools.partial(rules.exact_match, ignore_case=config.ignore_case))
        case kinds.EnvSource():
            return rules.RuleScorer(rules.environment_reward)
        case kinds.LengthSource(target=target):
            return rules.RuleScorer(lambda sample: rules.closeness_in_length(sample, target, run.max_new_tokens))
        case kinds.FormatSource(pattern=pattern, timeout=timeout):
            path = "rlhf.rewards.rules:matches_pattern"
            matcher = kinds.FunctionSource(path=path, kwargs={"pattern": pattern}, input="text", timeout=timeout)
            return FunctionReward(key, matcher, None, [], run.total_steps)
        case kinds.ReasoningGymSource(timeout=timeout):
            if "reasoning_gym" not in run.columns:
                raise UserError(f"{key} scores only generated problems. Set data.train=reasoning_gym:<name>.")
            scorer = kinds.FunctionSource(path="rlhf.rewards.reasoning_gym:score", input="text", timeout=timeout)
            return FunctionReward(key, scorer, None, run.columns, run.total_steps)
        case kinds.ModelSource():
            assert run.runtime is not None
            return ModelScorer(name, config, run.runtime)
        case kinds.JudgeSource():
            from rlhf.rewards.judge import JudgeReward

            return JudgeReward(key, config, run.columns)
        case kinds.HttpSource():
            from rlhf.rewards.http import HttpReward, RewardClient, parse_url

            return HttpReward(key, RewardClient(key, parse_url(key, config.url), config))
    raise UserError(f"{key}.type must be one of: {', '.join(kinds.SOURCE_TYPES)}.")


class ModelScorer(Reward):
    """Loads its model, and torch with it, only once the other sources are ready."""

    def __init__(self, name: str, config: kinds.ModelSource, runtime: Runtime) -> None:
        self.label = config.name
        self._arguments = (name, config, runtime)

    def wait_until_ready(self) -> None:
        from rlhf.rewards.reward_model import RewardModel

        self._model = RewardModel(*self._arguments)
        self.fingerprint = self._model.fingerprint

    def submit(self, samples: list[Sample]) -> Pending:
        return lambda: self._score(samples)

    def _score(self, samples: list[Sample]) -> list[RewardResult]:
        groups = []
        for draw, members in itertools.groupby(samples, key=lambda sample: sample.draw):
            group = list(members)
            groups.append(Group(draw, group[0].prompt, [sample.episode for sample in group]))
        scores = self._model.score(groups)  # Even with no groups: a sharded model needs every process.
        return [
            read_one({"score": value, "truncated": was_cut}, sample)
            for (value, was_cut), sample in zip(scores, samples, strict=True)
        ]
