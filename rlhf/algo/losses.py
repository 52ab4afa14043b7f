"""What the policy's losses share, the other per-token losses, and the weights that sum them over a minibatch."""

import torch
from torch import Tensor

from rlhf.algo.loss_types import LossInput

MAX_LOG_RATIO = 20.0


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
