"""Losses on preference pairs. A margin is the chosen answer's log-ratio to the reference, less the rejected one's."""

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
