"""The KL penalty as a part of the reward, and the control of its coefficient."""

import sys

import torch
from torch import Tensor

MAX_ERROR = 0.2
"""The controller takes the KL to be at most this far from its target, as a share of it."""
MIN_FACTOR = 0.1


def shape(
    scores: Tensor, logprobs: Tensor, ref_logprobs: Tensor | None, mask: Tensor, coef: float, placement: str
) -> tuple[Tensor, Tensor]:
    """The scores [N] that the estimator gets, and the costs [N, T] to take from its token rewards."""
    if ref_logprobs is None or placement in ("loss", "none"):
        return scores, torch.zeros_like(logprobs)
    costs = coef * (logprobs - ref_logprobs).where(mask, 0)
    if placement == "sequence":
        return scores - costs.sum(1), torch.zeros_like(costs)
    return scores, costs


def adapt(coef: float, kl: float, target: float, completions: int, horizon: int) -> float:
    """The next step's coefficient: a proportional controller that steers the KL per completion to `target`."""
    error = min(max(kl / target - 1, -MAX_ERROR), MAX_ERROR)
    # A batch of five horizons would take the coefficient to 0, which it could never leave, or turn it into a bonus.
    factor = max(1 + error * completions / horizon, MIN_FACTOR)
    return max(coef * factor, sys.float_info.min)
