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
        self._targets = targets
        # The logits' derivative by the products is the product of these two.
        self._slope = scaling.scale / temperature
        self._cap_slope = None
        if scaling.softcap:
            tanh = logits * (temperature / scaling.softcap)
            self._cap_slope = 1 - tanh.square_()
        self._distribution = torch.log_softmax(logits, -1, out=logits)
        self.logprobs, self.entropy = token_statistics(self._distribution, targets, needs_entropy)

    def gradient(self, slopes: list[Tensor], dtype: torch.dtype) -> Tensor:
        """By the products, given the loss's slope by each log-probability and then by each entropy. Call it once."""
        # d logprob / d logits = onehot - p, and d entropy / d logits = -p (log p + entropy).
        by_logprob = slopes[0][:, None] * self._slope
        factor = by_logprob
        if self.entropy is not None:
            by_entropy = slopes[1][:, None] * self._slope
            factor = (self._distribution + self.entropy[:, None]).mul_(by_entropy).add_(by_logprob)
        gradient = self._distribution.exp_().mul_(-factor)
        gradient.scatter_add_(1, self._targets[:, None], by_logprob)
        if self._cap_slope is not None:
            gradient *= self._cap_slope
        return gradient.to(dtype)
