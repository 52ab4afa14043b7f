"""Losses on preferences: DPO and its kin on pairs, and KTO on single answers that are desirable or not.

A pair's margin is the chosen answer's log-ratio to the reference, less the rejected one's.
"""

import torch
import torch.nn.functional as F
from torch import Tensor


def pair_margins(log_ratios: Tensor, lengths: Tensor, length_normalize: bool) -> Tensor:
    """`log_ratios` and `lengths` are [pairs, 2], with the chosen answer first."""
    chosen, rejected = (log_ratios / lengths if length_normalize else log_ratios).unbind(1)
    return chosen - rejected


def sigmoid_loss(margins: Tensor, beta: float, label_smoothing: float) -> Tensor:
    """DPO (arXiv 2305.18290). With smoothing, each label is taken to be wrong with that chance."""
    as_labelled, flipped = -F.logsigmoid(beta * margins), -F.logsigmoid(-beta * margins)
    return (1 - label_smoothing) * as_labelled + label_smoothing * flipped


def robust_loss(margins: Tensor, beta: float, label_smoothing: float) -> Tensor:
    """If that share of the labels is flipped, its expectation is DPO's loss on the true labels."""
    as_labelled, flipped = -F.logsigmoid(beta * margins), -F.logsigmoid(-beta * margins)
    return ((1 - label_smoothing) * as_labelled - label_smoothing * flipped) / (1 - 2 * label_smoothing)


def ipo_loss(margins: Tensor, beta: float) -> Tensor:
    """IPO (arXiv 2310.12036) draws the margin to a target, where DPO would raise it without end."""
    return (margins - 1 / (2 * beta)) ** 2


def sft_loss(logprobs: Tensor, chosen: Tensor, chosen_tokens: int) -> Tensor:
    """These answers' share of the mean negative log-probability of all of a batch's chosen tokens."""
    return -logprobs.where(chosen, 0).sum() / max(chosen_tokens, 1)


def reference_point(mismatched_log_ratios: Tensor) -> float:
    """An estimate of the KL to the reference, from prompts that were given other rows' answers. It has no gradient."""
    return max(mismatched_log_ratios.mean().item(), 0.0)


def kto_margins(log_ratios: Tensor, desirable: Tensor, point: float) -> Tensor:
    """How far each answer is on its own side of the reference point."""
    return torch.where(desirable, log_ratios - point, point - log_ratios)


def kto_loss(
    margins: Tensor, desirable: Tensor, beta: float, desirable_weight: float, undesirable_weight: float
) -> Tensor:
    """KTO (arXiv 2402.01306)."""
    weights = torch.where(desirable, desirable_weight, undesirable_weight)
    return weights * torch.sigmoid(-beta * margins)  # 1 - sigmoid(x), without its rounding.
