"""From what each source says about an episode to its score: weights, clipping and penalties."""

from itertools import accumulate
from itertools import compress
from itertools import pairwise
from rlhf.config.schema.rewards import EnvSource
from rlhf.config.schema.rewards import RewardSource
from rlhf.config.schema.rewards import ScoreConfig
from rlhf.rewards.scorer import RewardResult
from rlhf.types import Episode
from rlhf.types import Metrics
from rlhf.types import Score


def weighted_score(
    outcomes: dict[str, RewardResult],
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
    for name, outcome in outcomes.items():
        source = sources[name]
        if outcome.value is None:
            by_source[name] = None
        elif isinstance(outcome.value, list):
            rewards = [_clip(reward, source.clip) for reward in compress(outcome.value, episode.policy_mask)]
            by_source[name] = sum(rewards)
            if source.weight:
                so_far = per_token or [0.0] * len(rewards)
                per_token = [earlier + source.weight * reward for earlier, reward in zip(so_far, rewards, strict=True)]
        else:
            value = _clip(outcome.value, source.clip)
            by_source[name], weights[name] = value, source.weight
            total += source.weight * value
            if isinstance(source, EnvSource):
                per_turn = _turn_rewards(episode, source, config)

    extras = _metrics(outcomes)
    if episode.finish_reason == "length" and config.truncated == "unscored":
        return Score(None, by_source, None, extras)
    counted = _counted(outcomes, sources)
    # A failed source is not left out like one that does not apply: the rest of the sum would pass for a real score.
    if failures := [outcome.failure for outcome in counted if outcome.failure]:
        is_to_blame = not all(failure.blameless for failure in failures)
        return Score(None, by_source, None, extras, failed=is_to_blame and config.failed == "worst")
    if counted and all(outcome.value is None for outcome in counted):  # A run that only follows a teacher has none.
        return Score(None, by_source, None, extras)
    total -= _penalty(episode, config, max_new_tokens)
    return Score(_clip(total, config.clip), by_source, per_token, extras, per_turn, weights)


def _turn_rewards(episode: Episode, source: RewardSource, config: ScoreConfig) -> list[float]:
    """What each turn adds to the clipped sum. Otherwise the last turn would pay back all that a clip took off."""
    sums = accumulate(turn.reward or 0.0 for turn in episode.turns)
    clipped = [_clip(source.weight * _clip(so_far, source.clip), config.clip) for so_far in sums]
    return [after - before for before, after in pairwise([0.0, *clipped])]


def _metrics(outcomes: dict[str, RewardResult]) -> Metrics:
    metrics = {}
    for source, outcome in outcomes.items():
        for name, value in outcome.extras.items():
            metrics[f"reward/{source}/{name}"] = value
        metrics[f"reward/{source}/failed"] = float(outcome.failure is not None)
    return metrics


def _counted(outcomes: dict[str, RewardResult], sources: dict[str, RewardSource]) -> list[RewardResult]:
    weighted = [outcome for name, outcome in outcomes.items() if sources[name].weight]
    return weighted or list(outcomes.values())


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
