"""Per-token losses on flat [M] tensors, and the weights that sum them into a minibatch's loss."""

from typing import Protocol

import torch
from torch import Tensor

MAX_LOG_RATIO = 20.0


class ClipSettings(Protocol):
    """The `algo.loss` keys that shape the policy's loss."""

    clip_low: float
    clip_high: float
    dual_clip: float | None

    @property
    def ratio(self) -> str: ...


def clipped_policy_loss(
    logprobs: Tensor, old: Tensor, advantages: Tensor, settings: ClipSettings, sequences: Tensor
) -> tuple[Tensor, Tensor]:
    """PPO's clipped loss, and which tokens a bound has cut off from the gradient.

    `sequences` numbers each token's completion from 0. A sequence-level ratio needs whole completions.
    """
    log_ratio = logprobs - old
    if settings.ratio != "token":
        log_ratio = _sequence_log_ratio(log_ratio, sequences, average=settings.ratio == "sequence_mean")
    ratio = _bounded(log_ratio).exp()
    # Of `min(ratio * A, clip(ratio) * A)`, only the bound on the side that A pushes towards can bind.
    limited = torch.where(
        advantages > 0,
        ratio.clamp(max=1 + settings.clip_high),
        ratio.clamp(min=1 - settings.clip_low, max=settings.dual_clip),
    )
    is_clipped = (limited != ratio) & (advantages != 0)
    return -advantages * limited, is_clipped


def kl_loss(logprobs: Tensor, ref: Tensor, old: Tensor, estimator: str) -> Tensor:
    """An estimate of the KL from the policy to the reference, before its coefficient."""
    gap = ref - logprobs
    if estimator == "k2":
        return gap.square() / 2
    k3 = _bounded(gap).expm1() - _bounded(gap)
    if estimator == "k3":
        return k3
    if estimator == "k3_weighted":
        return k3 * _bounded(logprobs - old).exp()
    raise ValueError(f"the KL loss is k3, k2 or k3_weighted, not {estimator!r}")


def value_loss(values: Tensor, old_values: Tensor, returns: Tensor, clip: float | None) -> Tensor:
    error = (values - returns).square()
    if clip is not None:
        clipped = values.clamp(old_values - clip, old_values + clip)
        error = error.maximum((clipped - returns).square())
    return error / 2


def aggregation_weights(mask: Tensor, aggregation: str, max_new_tokens: int) -> Tensor:
    """[n, T] for a whole minibatch, so that its gradient does not depend on how it is then split up."""
    lengths = mask.sum(1, keepdim=True)
    completions = lengths.count_nonzero()
    denominators = {
        "token_mean": lengths.sum(),
        "sequence_mean": completions * lengths,
        "constant": completions * max_new_tokens,
    }
    return mask / denominators[aggregation].clamp(min=1)


def _sequence_log_ratio(log_ratio: Tensor, sequences: Tensor, average: bool) -> Tensor:
    """Gives each token its completion's mean or total, with the gradient passing through that token alone.

    Where a completion has one advantage, that is the gradient of the shared ratio. Where advantages differ
    by token, each token still answers for its own.
    """
    fixed = log_ratio.detach()
    totals = torch.zeros_like(fixed).index_add(0, sequences, fixed)[sequences]
    lengths = sequences.bincount()[sequences]
    own = log_ratio - fixed  # Its value is 0, and it carries the token's gradient.
    if average:
        return totals / lengths + own
    return totals + lengths * own


def _bounded(log_ratio: Tensor) -> Tensor:
    return log_ratio.clamp(-MAX_LOG_RATIO, MAX_LOG_RATIO)
