"""How far a student is from its teacher: on the sampled token, or over the whole vocabulary."""

import math

import torch
from torch import Tensor

LEAST_LOGPROB = -1e4
"""Stands in for the log of 0, which would turn a product with a probability of 0 into NaN."""


def teacher_advantages(teacher: Tensor, old: Tensor, mask: Tensor) -> Tensor:
    """[N, T]. As advantages, their expected gradient is that of the next token's KL(student, teacher)."""
    return (teacher - old).where(mask, 0)


def kl_divergence(first: Tensor, second: Tensor) -> Tensor:
    """[tokens] from log-probabilities [tokens, vocabulary]."""
    return (first.exp() * (first.clamp(min=LEAST_LOGPROB) - second.clamp(min=LEAST_LOGPROB))).sum(-1)


def generalized_jsd(student: Tensor, teacher: Tensor, beta: float) -> Tensor:
    """[tokens] the divergence of GKD. Its formula vanishes at both ends, which are defined as the two KLs."""
    if beta == 0:
        return kl_divergence(teacher, student)
    if beta == 1:
        return kl_divergence(student, teacher)
    mixture = torch.logaddexp(teacher + math.log(beta), student.clamp(min=LEAST_LOGPROB) + math.log1p(-beta))
    return beta * kl_divergence(teacher, mixture) + (1 - beta) * kl_divergence(student, mixture)
