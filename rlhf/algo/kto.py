"""KTO (arXiv 2402.01306): a loss on single answers, each of which is desirable or not."""

import torch
from torch import Tensor


def reference_point(mismatched_log_ratios: Tensor) -> float:
    """An estimate of the KL to the reference, from prompts that were given other rows' answers. It has no gradient."""
    return max(mismatched_log_ratios.mean().item(), 0.0)


def kto_margins(log_ratios: Tensor, desirable: Tensor, point: float) -> Tensor:
    """How far each answer is on its own side of the reference point."""
    return torch.where(desirable, log_ratios - point, point - log_ratios)


def kto_loss(
    margins: Tensor, desirable: Tensor, beta: float, desirable_weight: float, undesirable_weight: float
) -> Tensor:
    weights = torch.where(desirable, desirable_weight, undesirable_weight)
    return weights * torch.sigmoid(-beta * margins)  # 1 - sigmoid(x), without its rounding.
