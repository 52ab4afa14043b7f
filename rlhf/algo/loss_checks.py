"""Runs a user's loss, and holds what it returns to what the update needs."""

from collections.abc import Mapping

import torch
from torch import Tensor

from rlhf.algo.losses import Loss, LossInput, LossOutput, LossSettings


class BadLoss(ValueError):
    """The message says what the loss did, and what to do instead."""


def run_loss(loss: Loss, batch: LossInput, settings: LossSettings) -> LossOutput:
    """Gives [n, T] losses whose values and gradients are finite under the mask, and [n, T] metrics."""
    result: object = loss(batch, settings)
    losses, metrics = result if isinstance(result, tuple) and len(result) == 2 else (result, {})
    if not isinstance(losses, Tensor) or not isinstance(metrics, Mapping):
        given = f"({', '.join(type(part).__name__ for part in result)})" if isinstance(result, tuple) else None
        raise BadLoss(
            f"it returned {given or type(result).__name__}. Return a tensor of each token's loss, "
            "or that and a dict of metrics"
        )
    if losses.shape != batch.mask.shape:
        raise BadLoss(
            f"it returned shape {list(losses.shape)}; expected {list(batch.mask.shape)} (completions, tokens). Do not "
            "sum or average, since algo.loss.aggregation does that over the whole minibatch. To give each token its "
            "completion's loss, return `x[:, None].expand_as(batch.logprobs)`"
        )
    _check_gradient(losses, batch)
    return losses, {str(name): _per_token(value, name, batch.mask) for name, value in metrics.items()}


def _check_gradient(losses: Tensor, batch: LossInput) -> None:
    inputs = [tensor for tensor in (batch.logprobs, batch.entropy) if tensor is not None]
    slopes: list[Tensor] = []
    if losses.requires_grad:
        found = torch.autograd.grad(losses[batch.mask].sum(), inputs, retain_graph=True, allow_unused=True)
        slopes = [slope for slope in found if slope is not None]
    if not slopes:
        raise BadLoss(
            "its result has no gradient, so nothing would be learned. Compute it from batch.logprobs, with no "
            "detach(), item() or NumPy in between. To leave tokens out, multiply them by 0"
        )
    if not _are_finite(inputs, batch.mask):  # The model's own overflow, after which the update is skipped.
        return
    if not _are_finite([losses], batch.mask):
        raise BadLoss("it is NaN or infinite for a token. Look for a division by 0, or the log of a number up to 0")
    if not _are_finite(slopes, batch.mask):
        raise BadLoss(
            "its gradient is NaN or infinite for a token. Look for a square root of 0, or for a NaN that is thrown "
            "away: on padding, or in the branch that torch.where does not take"
        )


def _are_finite(tensors: list[Tensor], mask: Tensor) -> bool:
    return all(tensor.detach().where(mask, 0).isfinite().all() for tensor in tensors)


def _per_token(metric: object, name: object, mask: Tensor) -> Tensor:
    if not isinstance(metric, Tensor | float | int):
        raise BadLoss(f"its metric {name!r} must be a tensor or a number, not {type(metric).__name__}")
    values = torch.as_tensor(metric, device=mask.device).detach()
    if values.shape not in ((), (len(mask),), (len(mask), 1), mask.shape):
        raise BadLoss(
            f"its metric {name!r} has shape {list(values.shape)}. Give a value for each token, {list(mask.shape)}, "
            "for each completion, or one number"
        )
    return (values[:, None] if values.dim() == 1 else values).expand_as(mask)
