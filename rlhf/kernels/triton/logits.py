"""A softmax over the vocabulary that reads the products once for its statistics, and once more for its gradient."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from rlhf.kernels import logits
from rlhf.kernels.triton.layers import soft_capped
from rlhf.kernels.types import Scaling

BLOCK = 4096
MASKED = tl.constexpr(-1e30)  # A logit with no mass. It is finite, so that its product with 0 is not NaN.


class Softmax(logits.Softmax):
    def __init__(
        self, products: Tensor, scaling: Scaling, temperature: float, targets: Tensor, needs_entropy: bool
    ) -> None:
        tokens, vocabulary = products.shape
        self.logprobs, self._entropy, self._log_total = (products.new_empty(tokens) for _ in range(3))
        self.entropy = self._entropy if needs_entropy else None
        self._products = products
        self._inputs = (products, targets.clone(), self._log_total, self._entropy)  # A slice may be unaligned.
        softcap = scaling.softcap or 0.0
        self._settings = (float(scaling.scale), 1 / temperature, softcap, vocabulary, BLOCK)
        _statistics[(tokens,)](*self._inputs, self.logprobs, *self._settings, num_warps=8)

    def gradient(self, slopes: list[Tensor], dtype: torch.dtype) -> Tensor:
        tokens, vocabulary = self._products.shape
        output = self._products if dtype == torch.float32 else torch.empty_like(self._products, dtype=dtype)
        by_logprob = slopes[0].contiguous()
        by_entropy = None if self.entropy is None else slopes[1].contiguous()
        grid = (tokens, triton.cdiv(vocabulary, BLOCK))
        _gradient[grid](*self._inputs, by_logprob, by_entropy, output, *self._settings, num_warps=8)
        return output


@triton.jit
def load_logits(products, tokens, scale, inverse_temperature, SOFTCAP: tl.constexpr, VOCABULARY: tl.constexpr):
    """From one row of products. A token past the vocabulary is masked."""
    real = tokens < VOCABULARY
    logits = soft_capped(tl.load(products + tokens, real, other=0) * scale, SOFTCAP) * inverse_temperature
    return tl.where(real, tl.maximum(logits, MASKED, propagate_nan=tl.PropagateNan.ALL), MASKED)


@triton.jit
def _statistics(
    products,
    targets,
    log_totals,
    entropies,
    logprobs,
    scale,
    inverse_temperature,
    SOFTCAP: tl.constexpr,
    VOCABULARY: tl.constexpr,
    BLOCK: tl.constexpr,
):
    row = tl.program_id(0).to(tl.int64)
    products += row * VOCABULARY
    peak = tl.full([], MASKED, tl.float32)
    total = tl.zeros([BLOCK], tl.float32)
    weighted = tl.zeros([BLOCK], tl.float32)
    for start in range(0, VOCABULARY, BLOCK):
        logits = load_logits(products, start + tl.arange(0, BLOCK), scale, inverse_temperature, SOFTCAP, VOCABULARY)
        new_peak = tl.maximum(peak, tl.max(logits))
        decay, mass = tl.exp(peak - new_peak), tl.exp(logits - new_peak)
        total = total * decay + mass
        weighted = weighted * decay + mass * logits
        peak = new_peak
    log_total = peak + tl.log(tl.sum(total))
    target = load_logits(products, tl.load(targets + row), scale, inverse_temperature, SOFTCAP, VOCABULARY)
    tl.store(log_totals + row, log_total)
    tl.store(entropies + row, log_total - tl.sum(weighted) / tl.sum(total))
    tl.store(logprobs + row, target - log_total)


@triton.jit
def _gradient(
    products,
    targets,
    log_totals,
    entropies,
    by_logprob,
    by_entropy,
    output,
    scale,
    inverse_temperature,
    SOFTCAP: tl.constexpr,
    VOCABULARY: tl.constexpr,
    BLOCK: tl.constexpr,
):
    row = tl.program_id(0).to(tl.int64)
    tokens = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    logits = load_logits(products + row * VOCABULARY, tokens, scale, inverse_temperature, SOFTCAP, VOCABULARY)
    logprobs = logits - tl.load(log_totals + row)
    mass = tl.exp(logprobs)
    gradient = tl.load(by_logprob + row) * (tl.where(tokens == tl.load(targets + row), 1.0, 0.0) - mass)
    if by_entropy is not None:
        gradient -= tl.load(by_entropy + row) * mass * (logprobs + tl.load(entropies + row))
    if SOFTCAP > 0:
        tanh = logits / (inverse_temperature * SOFTCAP)
        gradient *= 1 - tanh * tanh
    tl.store(output + row * VOCABULARY + tokens, gradient * (scale * inverse_temperature), tokens < VOCABULARY)
