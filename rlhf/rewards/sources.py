"""Builds the scorer for each kind of reward source."""

import functools
import itertools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from rlhf.config import rewards as kinds
from rlhf.errors import UserError
from rlhf.rewards import rules
from rlhf.rewards.function import FunctionScorer
from rlhf.rewards.maths import MathScorer
from rlhf.rewards.returns import read_one
from rlhf.rewards.scorer import Outcome, Pending, Row, Scorer
from rlhf.types import Group


@dataclass(frozen=True)
class RunFacts:
    """What sources need to know about the run."""

    max_new_tokens: int
    total_steps: int
    columns: list[str]
    runtime: Any


def build_scorer(name: str, config: kinds.RewardSource, function: Callable[..., Any] | None, run: RunFacts) -> Scorer:
    key = f"reward.{name}"
    if isinstance(config, kinds.MathSource | kinds.ExactSource) and "answer" not in run.columns:
        raise UserError(
            f"{key} compares with each prompt's answer, but no answer column was found. Set data.answer_column. "
            f"The data's other columns are: {', '.join(run.columns) or 'none'}."
        )
    match config:
        case kinds.FunctionSource():
            return FunctionScorer(key, config, function, run.columns, run.total_steps)
        case kinds.MathSource():
            return MathScorer(key, config)
        case kinds.ExactSource():
            return rules.RuleScorer(functools.partial(rules.exact_match, ignore_case=config.ignore_case))
        case kinds.LengthSource(target=target):
            return rules.RuleScorer(lambda row: rules.closeness_in_length(row, target, run.max_new_tokens))
        case kinds.FormatSource(pattern=pattern, timeout=timeout):
            path = "rlhf.rewards.rules:matches_pattern"
            matcher = kinds.FunctionSource(path=path, kwargs={"pattern": pattern}, input="text", timeout=timeout)
            return FunctionScorer(key, matcher, None, [], run.total_steps)
        case kinds.ModelSource():
            return ModelScorer(name, config, run.runtime)
        case kinds.HttpSource():
            from rlhf.rewards.remote import HttpScorer, JudgeScorer

            if isinstance(config, kinds.JudgeSource):
                return JudgeScorer(key, config, run.columns)
            return HttpScorer(key, config)
    raise UserError(f"{key}.type must be one of: {', '.join(kinds.SOURCE_TYPES)}.")


class ModelScorer(Scorer):
    def __init__(self, name: str, config: kinds.ModelSource, runtime: Any) -> None:
        self.label, self._arguments = config.name, (name, config, runtime)

    def wait_until_ready(self) -> None:
        from rlhf.rewards.model import RewardModel

        self._model = RewardModel(*self._arguments)
        self.fingerprint = self._model.fingerprint

    def submit(self, rows: list[Row]) -> Pending:
        return lambda: self._score(rows)

    def _score(self, rows: list[Row]) -> list[Outcome]:
        by_draw = [list(group) for _, group in itertools.groupby(rows, key=lambda row: row.draw)]
        groups = [Group(group[0].draw, group[0].prompt, [row.completion for row in group]) for group in by_draw]
        scores = self._model.score(groups)  # Even with no groups: a sharded model needs every process.
        return [
            read_one({"score": value, "truncated": was_cut}, row)
            for (value, was_cut), row in zip(scores, rows, strict=True)
        ]
