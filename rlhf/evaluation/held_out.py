"""Statistics of held-out results. Answers to one prompt are not independent, so intervals count prompts."""

import math
from collections.abc import Sequence
from statistics import fmean, pvariance

from rlhf.evaluation.intervals import CONFIDENCE, interval, t_bound


def share_interval(by_prompt: Sequence[Sequence[float]]) -> tuple[float, float] | None:
    """Wilson's interval for the mean of values in [0, 1], at the sample size that their spread by prompt is worth."""
    prompts, count = len(by_prompt), sum(map(len, by_prompt))
    if prompts < 2:
        return None
    share = sum(map(sum, by_prompt)) / count
    variance = pvariance(_one_for_each(by_prompt)) / (prompts - 1)
    size = min(share * (1 - share) / variance, count) if variance > 1e-15 else prompts
    return _wilson(share, size, prompts)


def mean_interval(by_prompt: Sequence[Sequence[float]]) -> tuple[float, float] | None:
    """Student's interval for the mean of all values, in which each prompt counts once."""
    return interval(_one_for_each(by_prompt)) if by_prompt else None


def rate_interval(by_prompt: Sequence[Sequence[float]]) -> tuple[float, float] | None:
    """Wilson's interval for values that lie between 0 and 1, such as ties, and so vary less than single trials do."""
    if len(by_prompt) < 2:
        return None
    values = _one_for_each(by_prompt)
    # The spread allows for an unseen prompt at each end. For zeros and ones, the size stays the number of prompts.
    padded = [*values, 0.0, 1.0]
    size = len(values) * fmean(padded) * (1 - fmean(padded)) / pvariance(padded)
    return _wilson(min(max(fmean(values), 0.0), 1.0), size, len(values))


def _one_for_each(by_prompt: Sequence[Sequence[float]]) -> list[float]:
    """A value for each prompt, such that their mean and its standard error are those of all values, by cluster."""
    count = sum(map(len, by_prompt))
    mean = sum(map(sum, by_prompt)) / count
    return [mean + (sum(values) - mean * len(values)) * len(by_prompt) / count for values in by_prompt]


def _wilson(share: float, size: float, prompts: int) -> tuple[float, float]:
    weight = t_bound(CONFIDENCE, prompts - 1) ** 2 / size
    middle, margin = share + weight / 2, math.sqrt(weight * share * (1 - share) + weight**2 / 4)
    return max((middle - margin) / (1 + weight), 0.0), min((middle + margin) / (1 + weight), 1.0)


def pass_at(k: int, samples: int, passed: int) -> float:
    """The chance that k of the samples, drawn without replacement, hold one that passed (Chen et al. 2021)."""
    return 1 - math.comb(samples - passed, k) / math.comb(samples, k)
