"""Runs every reward source on a step's completions, and combines what they say into one score for each."""

from __future__ import annotations

import contextlib
import importlib
import logging
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from itertools import accumulate, compress, pairwise
from typing import TYPE_CHECKING, Self

from rlhf.config.schema.rewards import EnvSource, ModelSource, RewardSource, ScoreConfig
from rlhf.config.secrets import plain
from rlhf.errors import UserError
from rlhf.rewards.base import Failure, Pending, Reward, RewardContext, RewardResult, Sample, Start
from rlhf.types import Completion, Episode, Group, Metrics, RewardFunction, Score

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

    from rlhf.runtime.runtime import Runtime

logger = logging.getLogger(__name__)

FEWEST_JUDGED = 8
"""A source that has worked on a larger batch may fail on all of a smaller one by chance, as on `generate`'s last."""

MODULES = {"math": "math.reward", "model": "reward_model"} | dict.fromkeys(
    ("exact", "format", "length", "env"), "rules"
)
"""The types of reward whose file is not named after them."""


def reward_class(kind: str) -> type[Reward]:
    """`reasoning_gym` is `ReasoningGymReward`, in `reasoning_gym.py`."""
    module = importlib.import_module(f"rlhf.rewards.{MODULES.get(kind, kind)}")
    return getattr(module, kind.title().replace("_", "") + "Reward")


class RewardManager:
    """A run's reward sources. Leaving its `with` block ends their processes and threads."""

    def __init__(
        self,
        sources: dict[str, RewardSource],
        score: ScoreConfig,
        *,
        max_new_tokens: int,
        total_steps: int,
        columns: list[str],
        tokenizer: PreTrainedTokenizerBase | None,
        runtime: Runtime | None,
        functions: Mapping[str, RewardFunction] | None = None,
    ) -> None:
        """Only a reward model needs the `runtime`. `functions` are those handed to the Python API, by source."""
        self._sources = sources
        self._config = score
        self._max_new_tokens = max_new_tokens
        self._tokenizer = tokenizer
        self._reported: dict[str, set[str]] = {name: set() for name in sources}
        self._traced: set[str] = set()
        self._last_failure: dict[str, str] = {}
        self._largest_scored = dict.fromkeys(sources, 0)
        self.rewards: dict[str, Reward] = {}
        has_instances = any(isinstance(source, EnvSource) for source in sources.values())
        by_key = {f"reward.{name}": function for name, function in (functions or {}).items()}
        run = RewardContext(max_new_tokens, total_steps, list(columns), has_instances, runtime, by_key)
        # Workers load side by side. Models come last, so that a mistake elsewhere shows before a long download.
        models = [name for name, source in sources.items() if isinstance(source, ModelSource)]
        others = [name for name in sources if name not in models]
        with contextlib.ExitStack() as stack:
            for names in (others, models):
                for name in names:
                    self.rewards[name] = reward_class(sources[name].type)(f"reward.{name}", sources[name], run)
                    stack.callback(self.rewards[name].close)
                for name in names:
                    self.rewards[name].wait_until_ready()
            self._stack = stack.pop_all()
        self.reads_environments = any(reward.reads_environments for reward in self.rewards.values())
        self.fingerprints = {
            f"reward.{name}.name": reward.fingerprint for name, reward in self.rewards.items() if reward.fingerprint
        }

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._stack.close()
        self.rewards.clear()  # A reward model's memory goes with it.

    def begin(self, step: int) -> Scoring:
        return Scoring(self, step)

    def check_batch(self, scores: list[Score]) -> None:
        """Takes the scores of all processes, so that they all stop together."""
        scores = [score for score in scores if score.extras]  # No source is asked about an episode that failed.
        for name in self._sources:
            if not all(score.extras.get(f"reward/{name}/failed") for score in scores):
                self._largest_scored[name] = max(self._largest_scored[name], len(scores))
            elif scores and len(scores) >= min(self._largest_scored[name], FEWEST_JUDGED):
                detail = self._last_failure.get(name, "Another process has the cause in its log.")
                raise UserError(f"reward.{name} failed on all {len(scores)} completions of the batch. {detail}")

    def samples(self, step: int, group: Group, environments: Sequence[object]) -> list[Sample]:
        """An episode whose environment failed has none: it never came to an answer."""
        samples = []
        for index, (episode, environment) in enumerate(zip(group.episodes, environments, strict=True)):
            if episode.finish_reason != "env_error":
                stop_token = self._stop_token(episode.turns[-1].completion)
                samples.append(
                    Sample(step, group.draw, index, episode, stop_token, self._context(episode), environment)
                )
        return samples

    def _context(self, episode: Episode) -> str | None:
        if self._tokenizer is None or len(episode.turns) == 1:
            return None
        last = episode.turns[-1]
        return self._tokenizer.decode(last.context or episode.prompt.ids + episode.ids[: -len(last.completion.ids)])

    def _stop_token(self, completion: Completion) -> str:
        """The special token that ended the completion, as text."""
        if self._tokenizer is None or completion.finish_reason != "stop":
            return ""
        last = completion.ids[-1:]
        is_special = not self._tokenizer.decode(last, skip_special_tokens=True)
        return self._tokenizer.decode(last) if is_special else ""

    def score(self, sample: Sample, results: dict[str, RewardResult]) -> Score:
        results = {name: results[name] for name in self._sources}  # The order of a sum changes its rounding.
        for name, result in results.items():
            if result.failure:
                self._report(name, sample, result.failure)
        return weighted_score(results, sample.episode, self._sources, self._config, self._max_new_tokens)

    def score_broken(self, episode: Episode) -> Score:
        """For an episode whose environment failed. Before its first turn, that cannot be the policy's doing."""
        is_its_doing = bool(episode.turns) and not episode.is_blameless
        return Score(None, dict.fromkeys(self._sources), failed=is_its_doing and self._config.failed == "worst")

    def _report(self, name: str, sample: Sample, failure: Failure) -> None:
        label = self.rewards[name].label
        who = f"reward.{name} ({label})" if label else f"reward.{name}"
        message = plain(f"On {sample}, {who} {failure.summary}.")
        self._last_failure[name] = message
        if failure.kind in self._reported[name]:
            return
        self._reported[name].add(failure.kind)
        if not self._sources[name].weight:
            fate = "keep their score"
        elif failure.blameless or self._config.failed == "unscored":
            fate = "go unscored"
        else:
            fate = "get their group's lowest score"
        message += f" Such rows {fate}; reward/{name}/failed counts them, and this is not shown again."
        if failure.trace and name not in self._traced:
            self._traced.add(name)
            message += "\n" + plain(failure.trace.rstrip())
        logger.warning(message)


class Scoring:
    """One batch on its way through the sources: `add` each group, `close`, do other work, then take the `result`."""

    def __init__(self, manager: RewardManager, step: int) -> None:
        self._manager = manager
        self._step = step
        self._groups: dict[int, list[Sample]] = {}
        self._episodes: dict[int, list[Episode]] = {}
        self._pending: dict[Start, list[tuple[str, list[Sample], Pending]]] = defaultdict(list)
        self._results: dict[tuple[int, int], dict[str, RewardResult]] = defaultdict(dict)
        self._is_closed = False

    def add(self, group: Group, environments: Sequence[object] = ()) -> None:
        """`environments` has each episode's instance of the user's class, if there is one."""
        assert not self._is_closed and group.draw not in self._groups
        self._episodes[group.draw] = group.episodes
        samples = self._manager.samples(self._step, group, environments or [None] * len(group.episodes))
        self._groups[group.draw] = samples
        if samples:
            self._submit("each_group", samples)

    def close(self) -> None:
        if not self._is_closed:
            self._is_closed = True
            self._groups = dict(sorted(self._groups.items()))
            samples = [sample for group in self._groups.values() for sample in group]
            self._submit("whole_batch", samples)
            self._submit("when_asked", samples)

    def run_foreground(self) -> None:
        """Runs the sources that have no background, such as reward models. Any thread may then take the result."""
        self.close()
        self._collect("when_asked")

    def result(self) -> dict[int, list[Score]]:
        """Each group's scores, by its draw."""
        self.run_foreground()  # This thread does its own share before it waits for the others.
        self._collect("each_group")
        self._collect("whole_batch")

        return {draw: self._scores_of(draw) for draw in self._groups}

    def _scores_of(self, draw: int) -> list[Score]:
        scores = {}
        for sample in self._groups[draw]:
            scores[sample.index] = self._manager.score(sample, self._results[draw, sample.index])
        group = [scores.get(index) or self._manager.score_broken(one) for index, one in enumerate(self._episodes[draw])]
        return _filled(group, worst(group))  # If the group has no score at all, its prompt is the suspect.

    def _submit(self, starts: Start, samples: list[Sample]) -> None:
        for name, reward in self._manager.rewards.items():
            if reward.starts == starts:
                self._pending[starts].append((name, samples, reward.submit(samples)))

    def _collect(self, starts: Start) -> None:
        for name, samples, pending in self._pending.pop(starts, []):
            for sample, result in zip(samples, pending(), strict=True):
                self._results[sample.draw, sample.index][name] = result


def weighted_score(
    results: dict[str, RewardResult],
    episode: Episode,
    sources: dict[str, RewardSource],
    config: ScoreConfig,
    max_new_tokens: int,
) -> Score:
    by_source: dict[str, float | None] = {}
    weights: dict[str, float] = {}
    total = 0.0
    per_token: list[float] | None = None
    per_turn: list[float] | None = None
    for name, result in results.items():
        source = sources[name]
        if result.value is None:
            by_source[name] = None
        elif isinstance(result.value, list):
            rewards = [_clip(reward, source.clip) for reward in compress(result.value, episode.policy_mask)]
            by_source[name] = sum(rewards)
            if source.weight:
                so_far = per_token or [0.0] * len(rewards)
                per_token = [earlier + source.weight * reward for earlier, reward in zip(so_far, rewards, strict=True)]
        else:
            value = _clip(result.value, source.clip)
            by_source[name], weights[name] = value, source.weight
            total += source.weight * value
            if isinstance(source, EnvSource):
                per_turn = _turn_rewards(episode, source, config)

    extras = _metrics(results)
    if episode.finish_reason == "length" and config.truncated == "unscored":
        return Score(None, by_source, None, extras)
    counted = _counted(results, sources)
    # A failed source is not left out like one that does not apply: the rest of the sum would pass for a real score.
    if failures := [result.failure for result in counted if result.failure]:
        is_to_blame = not all(failure.blameless for failure in failures)
        return Score(None, by_source, None, extras, failed=is_to_blame and config.failed == "worst")
    if counted and all(result.value is None for result in counted):  # A run that only follows a teacher has none.
        return Score(None, by_source, None, extras)
    total -= _penalty(episode, config, max_new_tokens)
    return Score(_clip(total, config.clip), by_source, per_token, extras, per_turn, weights)


def _turn_rewards(episode: Episode, source: RewardSource, config: ScoreConfig) -> list[float]:
    """What each turn adds to the clipped sum. Otherwise the last turn would pay back all that a clip took off."""
    sums = accumulate(turn.reward or 0.0 for turn in episode.turns)
    clipped = [_clip(source.weight * _clip(so_far, source.clip), config.clip) for so_far in sums]
    return [after - before for before, after in pairwise([0.0, *clipped])]


def _metrics(results: dict[str, RewardResult]) -> Metrics:
    metrics = {}
    for source, result in results.items():
        for name, value in result.extras.items():
            metrics[f"reward/{source}/{name}"] = value
        metrics[f"reward/{source}/failed"] = float(result.failure is not None)
    return metrics


def _counted(results: dict[str, RewardResult], sources: dict[str, RewardSource]) -> list[RewardResult]:
    weighted = [result for name, result in results.items() if sources[name].weight]
    return weighted or list(results.values())


def _penalty(episode: Episode, config: ScoreConfig, max_new_tokens: int) -> float:
    penalty = config.truncation_penalty if episode.finish_reason == "length" else 0.0
    soft_zone = config.overlong_fraction * max_new_tokens
    if soft_zone:
        longest = max(len(turn.completion.ids) for turn in episode.turns)
        excess = longest - (max_new_tokens - soft_zone)
        penalty += config.overlong_penalty * _clip(excess / soft_zone, (0, 1))
    return penalty


def _clip(value: float, bounds: tuple[float, float] | None) -> float:
    if bounds is None:
        return value
    low, high = bounds
    return float(min(max(value, low), high))


def worst(scores: Iterable[Score]) -> Score | None:
    """The lowest of those that were really earned. `score.failed=worst` gives it to those that failed."""
    earned = [score for score in scores if score.total is not None and not score.failed]
    return min(earned, key=_earned, default=None)


def _earned(score: Score) -> float:
    return (score.total or 0.0) + sum(score.per_token or ())


def fill_from_batch(groups: dict[int, list[Score]]) -> dict[int, list[Score]]:
    """For groups of one, which have only the batch to be compared with."""
    lowest = worst(score for group in groups.values() for score in group)
    return {draw: _filled(group, lowest) if len(group) == 1 else group for draw, group in groups.items()}


def _filled(group: list[Score], lowest: Score | None) -> list[Score]:
    """Left unscored, a failure would escape the push that a wrong answer gets, and the policy would learn to fail."""
    if lowest is None:
        return group
    return [replace(score, total=_earned(lowest)) if score.failed else score for score in group]
