"""Picks the softmax of the output layer: Triton's on a GPU, if it agrees with torch's."""

import logging
from functools import partial

import torch
from torch import Tensor

from rlhf.kernels.logits import Softmax
from rlhf.kernels.types import Scaling
from rlhf.models.proofs import find_problem, kernel_disagreement

logger = logging.getLogger(__name__)


def choose_softmax(device: torch.device, dtype: torch.dtype) -> type[Softmax]:
    if device.type != "cuda":
        return Softmax
    if problem := find_problem(partial(_softmax_problem, device, dtype)):
        logger.warning("Using the slower, portable output layer instead of Triton's: %s.", problem)
        return Softmax
    return _triton_softmax()


def _triton_softmax() -> type[Softmax]:
    from rlhf.kernels.triton.logits import TritonSoftmax

    return TritonSoftmax


def _softmax_problem(device: torch.device, dtype: torch.dtype) -> str | None:
    """Compares the log-probabilities, the entropies and the gradient."""
    generator = torch.Generator().manual_seed(0)
    products = 3 * torch.randn(4, 5008, generator=generator).to(device)
    slopes = list(torch.randn(2, 4, generator=generator).to(device))
    targets = torch.arange(4, device=device)

    def results(kind: type[Softmax]) -> list[Tensor]:
        softmax = kind(products.clone(), Scaling(0.5, 4.0), temperature=0.7, targets=targets, needs_entropy=True)
        assert softmax.entropy is not None
        return [softmax.logprobs, softmax.entropy, softmax.gradient(slopes, dtype)]

    return kernel_disagreement(results(_triton_softmax()), results(Softmax), dtype)
