"""What the policy's losses are given and share, the other per-token losses, and the weights that sum them.

n is a micro-batch's completions, T the longest one's tokens.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, Protocol

import torch
from torch import Tensor

MAX_LOG_RATIO = 20.0


@dataclass(frozen=True)
class LossInput:
    """Some of a minibatch's completions, a whole one in each row. Every tensor is [n, T], and 0 outside the mask."""

    logprobs: Tensor
    """Under the policy that is being updated, with gradient."""
    old_logprobs: Tensor
    """Under the policy as it was before the step's first update."""
    ref_logprobs: Tensor | None
    """Under the reference; None at `algo.kl.coef=0`."""
    advantages: Tensor
    mask: Tensor
    """bool: the tokens that the policy wrote. An episode's turns follow on without their observations."""
    sampler_logprobs: Tensor | None = None
    """As the sampler recorded them. Without a correction or `algo.recompute_logprobs`, they are `old_logprobs`."""
    entropy: Tensor | None = None
    """Of the distribution that each token came from, with gradient; None without `algo.loss.needs_entropy`."""
    columns: Mapping[str, list[Any]] = field(default_factory=dict)
    """The data's columns, one entry for each completion."""


class LossSettings(Protocol):
    """The `algo.loss` keys."""

    clip_low: float
    clip_high: float
    dual_clip: float | None
    cispo_cap: float
    sapo_tau_positive: float
    sapo_tau_negative: float
    dppo_delta: float | None
    """Never None for the `dppo` loss or for a user's."""
    kwargs: dict[str, Any]

    @property
    def ratio(self) -> str: ...
    @property
    def dppo_divergence(self) -> str: ...


LossOutput = tuple[Tensor, Mapping[str, Tensor]]
"""Each token's loss, and metrics for each token, whose means are logged."""

Loss = Callable[[LossInput, LossSettings], Tensor | tuple[Tensor, Mapping[str, Tensor | float]]]


def importance_ratio(batch: LossInput, level: str) -> Tensor:
    """The current probability over the old one, of each token or of its completion. `level` is `algo.loss.ratio`."""
    log_ratio = batch.logprobs - batch.old_logprobs
    if level != "token":
        log_ratio = _sequence_log_ratio(log_ratio, batch.mask, average=level == "sequence_mean")
    return _bounded(log_ratio).exp()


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


def _sequence_log_ratio(log_ratio: Tensor, mask: Tensor, average: bool) -> Tensor:
    """Gives each token its completion's mean or total, with the gradient passing through that token alone.

    Where a completion has one advantage, that is the gradient of the shared ratio. Where advantages differ
    by token, each token still answers for its own.
    """
    fixed = log_ratio.detach()
    # Added in the tokens' order. The rounding of `sum` would depend on how wide the padding is.
    rows = torch.arange(len(mask), device=mask.device).repeat_interleave(mask.shape[1])
    totals = fixed.new_zeros(len(mask)).index_add(0, rows, fixed.where(mask, 0).flatten())[:, None]
    lengths = mask.sum(1, keepdim=True).clamp(min=1)
    own = log_ratio - fixed  # Its value is 0, and it carries the token's gradient.
    if average:
        return totals / lengths + own
    return totals + lengths * own


def _bounded(log_ratio: Tensor) -> Tensor:
    return log_ratio.clamp(-MAX_LOG_RATIO, MAX_LOG_RATIO)
