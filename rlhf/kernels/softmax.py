"""A softmax over the vocabulary, with the gradient of what a loss takes from it."""

import torch
from torch import Tensor

from rlhf.kernels.types import Scaling


def logits_in_place(products: Tensor, scaling: Scaling, temperature: float) -> Tensor:
    if scaling.softcap:
        return products.mul_(scaling.scale / scaling.softcap).tanh_().mul_(scaling.softcap / temperature)
    return products if scaling.scale == temperature else products.mul_(scaling.scale / temperature)


def token_statistics(distribution: Tensor, targets: Tensor, needs_entropy: bool) -> tuple[Tensor, Tensor | None]:
    """Each target's log-probability, and the entropy, from log-probabilities over the vocabulary."""
    entropy = -(distribution.exp() * distribution.clamp(min=-1e4)).sum(-1) if needs_entropy else None
    return distribution.gather(1, targets[:, None]).squeeze(1), entropy


class Softmax:
    """Of an output layer's products, [tokens, vocabulary] in float32, which it may overwrite."""

    logprobs: Tensor
    entropy: Tensor | None

    def __init__(
        self, products: Tensor, scaling: Scaling, temperature: float, targets: Tensor, needs_entropy: bool
    ) -> None:
        logits = logits_in_place(products, scaling, temperature)
        self._slope, self._targets = scaling.scale / temperature, targets
        self._cap_slope = 1 - (logits * (temperature / scaling.softcap)).square_() if scaling.softcap else None
        self._distribution = torch.log_softmax(logits, -1, out=logits)
        self.logprobs, self.entropy = token_statistics(self._distribution, targets, needs_entropy)

    def gradient(self, slopes: list[Tensor], dtype: torch.dtype) -> Tensor:
        """By the products, given the loss's slope by each log-probability and then by each entropy. Call it once."""
        # d logprob / d logits = onehot - p, and d entropy / d logits = -p (log p + entropy).
        slopes = [slope[:, None] * self._slope for slope in slopes]
        factor = slopes[0]
        if self.entropy is not None:
            factor = (self._distribution + self.entropy[:, None]).mul_(slopes[1]).add_(slopes[0])
        gradient = self._distribution.exp_().mul_(-factor).scatter_add_(1, self._targets[:, None], slopes[0])
        if self._cap_slope is not None:
            gradient *= self._cap_slope
        return gradient.to(dtype)
