"""Student's t intervals over seeds, and what they allow a study to claim."""

import itertools
import math
import statistics
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from scipy.special import stdtrit

CONFIDENCE = 0.95


@dataclass(frozen=True)
class Difference:
    """The mean over seeds of one arm's reward minus another's. The first has the higher mean."""

    higher: str
    lower: str
    mean: float
    interval: tuple[float, float] | None

    @property
    def is_clear(self) -> bool:
        return self.interval is not None and self.interval[0] > 0


def interval(values: Sequence[float], confidence: float = CONFIDENCE) -> tuple[float, float] | None:
    """A two-sided interval for the mean, or None where the values say nothing about their spread."""
    # Two equal values of a reward that moves in steps are as likely luck as a sign of no noise.
    if len(values) < 2 or (len(values) == 2 and math.isclose(values[0], values[1], abs_tol=1e-12)):
        return None
    mean = statistics.fmean(values)
    margin = t_bound(confidence, len(values) - 1) * statistics.stdev(values) / math.sqrt(len(values))
    return mean - margin, mean + margin


def paired_differences(rewards: Mapping[str, Sequence[float]]) -> list[Difference]:
    """Every pair of arms, best first. The intervals hold together (Bonferroni), as the best is picked afterwards."""
    ranked = sorted(rewards, key=lambda arm: -statistics.fmean(rewards[arm]))
    pairs = list(itertools.combinations(ranked, 2))
    differences = []
    for higher, lower in pairs:
        gaps = [first - second for first, second in zip(rewards[higher], rewards[lower], strict=True)]
        bounds = interval(gaps, 1 - (1 - CONFIDENCE) / len(pairs))
        differences.append(Difference(higher, lower, statistics.fmean(gaps), bounds))
    return differences


def winner(differences: Sequence[Difference]) -> str | None:
    """The arm that is clearly above every other."""
    best = differences[0].higher if differences else None
    return best if all(pair.is_clear for pair in differences if pair.higher == best) else None


def t_bound(confidence: float, freedom: int) -> float:
    """The t for which Student's distribution has `confidence` of its mass between -t and t."""
    return float(stdtrit(freedom, (1 + confidence) / 2))


def mean_or_none(values: Iterable[float | None]) -> float | None:
    known = [value for value in values if value is not None]
    return statistics.fmean(known) if known else None
