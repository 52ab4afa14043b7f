"""Runs every reward source on a step's completions, and combines what they say into one score for each."""

import contextlib
import logging
from collections.abc import Callable
from typing import Any, Self

from rlhf.config.rewards import ModelSource, RewardSource, ScoreConfig
from rlhf.errors import UserError
from rlhf.rewards.scorer import Failure, Outcome, Pending, Row, Scorer, printable
from rlhf.rewards.sources import RunFacts, build_scorer
from rlhf.types import Completion, Group, Score

logger = logging.getLogger(__name__)


class Rewards:
    """A run's reward sources. Leaving its `with` block ends their processes and threads."""

    def __init__(
        self,
        sources: dict[str, RewardSource],
        score: ScoreConfig,
        *,
        max_new_tokens: int,
        total_steps: int,
        columns: list[str],
        tokenizer: Any,
        runtime: Any,
        functions: dict[str, Callable[..., Any]] | None = None,
    ) -> None:
        self._sources, self._config, self._max_new_tokens, self._tokenizer = sources, score, max_new_tokens, tokenizer
        self._reported: dict[str, set[str]] = {name: set() for name in sources}
        self._traced: set[str] = set()
        self._last_failure: dict[str, str] = {}
        self._scorers: dict[str, Scorer] = {}
        run = RunFacts(max_new_tokens, total_steps, list(columns), runtime)
        with contextlib.ExitStack() as stack:
            for name, config in sources.items():
                self._scorers[name] = build_scorer(name, config, (functions or {}).get(name), run)
                stack.callback(self._scorers[name].close)
            # Workers load side by side. Models come last, so that a mistake elsewhere shows before a long download.
            for name in sorted(sources, key=lambda name: isinstance(sources[name], ModelSource)):
                self._scorers[name].wait_until_ready()
            self._stack = stack.pop_all()
        self.fingerprints = {f"reward.{name}.name": s.fingerprint for name, s in self._scorers.items() if s.fingerprint}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._stack.close()
        self._scorers.clear()  # A reward model's memory goes with it.

    def begin(self, step: int) -> "Scoring":
        return Scoring(self._scorers, lambda group: self._rows(step, group), self._score)

    def check_batch(self, scores: list[Score]) -> None:
        """Takes the scores of all processes, so that they all stop together."""
        for name in self._sources:
            if scores and all(score.extras.get(f"reward/{name}/failed") for score in scores):
                detail = self._last_failure.get(name, "Another process has the cause in its log.")
                raise UserError(f"reward.{name} failed on all {len(scores)} completions of the batch. {detail}")

    def _rows(self, step: int, group: Group) -> list[Row]:
        return [
            Row(step, group.draw, index, group.prompt, completion, self._stop_token(completion))
            for index, completion in enumerate(group.completions)
        ]

    def _stop_token(self, completion: Completion) -> str:
        last = completion.ids[-1:]
        if self._tokenizer is None or completion.finish_reason != "stop":
            return ""
        return "" if self._tokenizer.decode(last, skip_special_tokens=True) else self._tokenizer.decode(last)

    def _score(self, row: Row, outcomes: dict[str, Outcome]) -> Score:
        for name, outcome in outcomes.items():
            if outcome.failure:
                self._report(name, row, outcome.failure)
        return combine(outcomes, row.completion, self._sources, self._config, self._max_new_tokens)

    def _report(self, name: str, row: Row, failure: Failure) -> None:
        label = self._scorers[name].label
        who = f"reward.{name} ({label})" if label else f"reward.{name}"
        message = self._last_failure[name] = printable(f"On {row}, {who} {failure.summary}.")
        if failure.kind in self._reported[name]:
            return
        self._reported[name].add(failure.kind)
        fate = "go unscored" if self._sources[name].weight else "keep their score"
        message += f" Such rows {fate}; reward/{name}/failed counts them, and this is not shown again."
        if failure.trace and name not in self._traced:
            self._traced.add(name)
            message += "\n" + printable(failure.trace.rstrip())
        logger.warning(message)


class Scoring:
    """One batch on its way through the sources: `add` each group, `close`, do other work, then take the `result`."""

    def __init__(
        self,
        scorers: dict[str, Scorer],
        rows_of: Callable[[Group], list[Row]],
        score: Callable[[Row, dict[str, Outcome]], Score],
    ) -> None:
        self._scorers, self._rows_of, self._score = scorers, rows_of, score
        self._groups: dict[int, list[Row]] = {}
        self._pending: list[tuple[str, list[Row], Pending]] = []
        self._is_closed = False

    def add(self, group: Group) -> None:
        assert not self._is_closed and group.draw not in self._groups
        self._groups[group.draw] = self._rows_of(group)
        self._submit("each_group", self._groups[group.draw])

    def close(self) -> None:
        if not self._is_closed:
            self._is_closed = True
            self._groups = dict(sorted(self._groups.items()))
            rows = [row for group in self._groups.values() for row in group]
            self._submit("whole_batch", rows)
            self._submit("when_asked", rows)

    def result(self) -> dict[int, list[Score]]:
        """Each group's scores, by its draw."""
        self.close()
        outcomes: dict[tuple[str, int, int], Outcome] = {}
        # This thread does its own share before it waits for the others.
        for name, rows, pending in sorted(self._pending, key=lambda job: self._scorers[job[0]].starts != "when_asked"):
            outcomes |= {(name, row.draw, row.index): outcome for row, outcome in zip(rows, pending(), strict=True)}
        return {
            draw: [self._score(row, {name: outcomes[name, draw, row.index] for name in self._scorers}) for row in rows]
            for draw, rows in self._groups.items()
        }

    def _submit(self, starts: str, rows: list[Row]) -> None:
        for name, scorer in self._scorers.items():
            if scorer.starts == starts:
                self._pending.append((name, rows, scorer.submit(rows)))


def combine(
    outcomes: dict[str, Outcome],
    completion: Completion,
    sources: dict[str, RewardSource],
    config: ScoreConfig,
    max_new_tokens: int,
) -> Score:
    by_source: dict[str, float | None] = {}
    extras: dict[str, float] = {}
    total, per_token = 0.0, None
    for name, outcome in outcomes.items():
        value, weight, clip = outcome.value, sources[name].weight, sources[name].clip
        figures = outcome.extras | {"failed": float(outcome.failure is not None)}
        extras |= {f"reward/{name}/{figure}": number for figure, number in figures.items()}
        if value is None:
            by_source[name] = None
        elif isinstance(value, list):
            rewards = [_clip(reward, clip) for reward in value]
            by_source[name] = sum(rewards)
            if weight:
                per_token = [a + weight * b for a, b in zip(per_token or [0.0] * len(rewards), rewards, strict=True)]
        else:
            by_source[name] = _clip(value, clip)
            total += weight * _clip(value, clip)
    counted = [outcomes[name] for name in outcomes if sources[name].weight] or list(outcomes.values())
    # A failed source is not left out like one that does not apply: the rest of the sum would pass for a real score.
    is_unknown = any(outcome.failure for outcome in counted) or all(outcome.value is None for outcome in counted)
    if is_unknown or (completion.finish_reason == "length" and config.truncated == "unscored"):
        return Score(None, by_source, None, extras)
    return Score(_clip(total - _penalty(completion, config, max_new_tokens), config.clip), by_source, per_token, extras)


def _penalty(completion: Completion, config: ScoreConfig, max_new_tokens: int) -> float:
    penalty = config.truncation_penalty if completion.finish_reason == "length" else 0.0
    if soft_zone := config.overlong_fraction * max_new_tokens:
        excess = len(completion.ids) - (max_new_tokens - soft_zone)
        penalty += config.overlong_penalty * _clip(excess / soft_zone, (0, 1))
    return penalty


def _clip(value: float, bounds: tuple[float, float] | None) -> float:
    return value if bounds is None else float(min(max(value, bounds[0]), bounds[1]))
