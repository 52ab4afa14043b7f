"""DPPO: the bound is on how far a token's probability has moved, not on its ratio, so rare tokens may grow."""

import torch
from torch import Tensor

from rlhf.algo.losses import LossInput, LossOutput, LossSettings, importance_ratio

LEAST_REST = 1e-7
"""In float32, a nearly certain token's probability rounds to 1 and leaves nothing for all the others."""


def loss(batch: LossInput, settings: LossSettings) -> LossOutput:
    assert settings.dppo_delta is not None
    current, old = batch.logprobs.detach(), batch.old_logprobs
    moved = current.exp() - old.exp()
    divergence = moved.abs() if settings.dppo_divergence == "tv" else binary_kl(old, current)
    is_masked = (batch.advantages * moved > 0) & (divergence > settings.dppo_delta)
    losses = -importance_ratio(batch, settings.ratio) * batch.advantages
    return losses.where(~is_masked, 0), {"policy/clip_fraction": is_masked}


def binary_kl(old: Tensor, current: Tensor) -> Tensor:
    """KL(old, current) for the choice between this token and all the others, from its log-probabilities."""
    old_rest, current_rest = ((-torch.expm1(logprobs)).clamp(min=LEAST_REST) for logprobs in (old, current))
    return old.exp() * (old - current) + old_rest * (old_rest / current_rest).log()
