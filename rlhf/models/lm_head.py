"""Log-probabilities from hidden states, in chunks, so that memory never holds tokens x vocabulary."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from rlhf.kernels.logits import Scaling, Softmax
from rlhf.kernels.products import add_product, float_product
from rlhf.models.verify import kernel_disagreement, verify

SOFTCAP_NAMES = ("final_logit_softcapping", "logits_soft_cap", "output_logit_soft_cap")
# Logits per chunk. Large enough for efficient products; on a CPU, small enough to matter little beside the weights.
CPU_CHUNK_LOGITS = 2**24
GPU_CHUNK_LOGITS = 2**28
VOCABULARY_LOSS_TENSORS = 4
"""A loss over the vocabulary holds about this many times as much of a chunk, so its chunks are that much smaller."""
FP16_SLOPE = 1024.0
"""A chunk's largest slope is brought to this in fp16, where most of the logits' gradient would round to zero."""


@dataclass(frozen=True)
class TokenLoss:
    """A loss on a micro-batch's target tokens."""

    loss: Callable[[Tensor, Tensor | None, slice], Tensor]
    """(log-probabilities, entropies, which of the tokens these are) -> their summed loss."""
    needs_entropy: bool = False
    per_token: bool = True
    """False if a token's loss depends on other tokens, which costs a second pass over a head of several chunks."""
    vocabulary_loss: Callable[[slice, Tensor], Tensor] | None = None
    """(which of the tokens, their log-probabilities [tokens, vocabulary]) -> a further summed loss."""


class LmHead:
    """A model's output layer with its logit scale and soft cap, for one pass at the current weights."""

    def __init__(
        self, model: PreTrainedModel, dtype: torch.dtype, temperature: float = 1.0, softmax: type[Softmax] = Softmax
    ) -> None:
        config = model.config.get_text_config()
        self.linear: nn.Linear = model.get_output_embeddings()
        self.weight = self.linear.weight.detach().to(dtype)
        multiplier = getattr(config, "logit_scale", None) or getattr(config, "lm_head_multiplier", None) or 1
        divisor = getattr(config, "logits_scaling", None) or 1
        softcap = next((getattr(config, name) for name in SOFTCAP_NAMES if getattr(config, name, None)), None)
        self.scaling = Scaling(multiplier / divisor, softcap, temperature)
        self._softmax = softmax

    def products(self, hidden: Tensor) -> Tensor:
        """[tokens, vocabulary] in float32, before any scaling. No gradient flows through this."""
        if getattr(self.linear, "packed", None):  # The sampler's module, on a CPU.
            return self.linear(hidden, torch.float32)
        if self.weight.dtype == self.linear.weight.dtype == torch.float32:
            return self.linear(hidden)
        products = float_product(hidden.to(self.weight.dtype), self.weight.T)
        return products if self.linear.bias is None else products.add_(self.linear.bias)

    def softmax(self, products: Tensor, targets: Tensor, needs_entropy: bool) -> Softmax:
        """It may overwrite the products."""
        return self._softmax(products, self.scaling, targets, needs_entropy)

    @torch.enable_grad()
    def vocabulary_slopes(self, products: Tensor, loss_of: Callable[[Tensor], Tensor]) -> tuple[Tensor, Tensor]:
        """A loss on the log-probabilities of the whole vocabulary, and its derivative by the products."""
        products = products.detach().requires_grad_()
        loss = loss_of(self.scaling.logits(products).log_softmax(-1))
        return loss.detach(), torch.autograd.grad(loss, products)[0]

    def chunks(self, tokens: int, smaller_by: int = 1) -> list[slice]:
        """Of near-equal size."""
        most_logits = (GPU_CHUNK_LOGITS if self.weight.is_cuda else CPU_CHUNK_LOGITS) // smaller_by
        most_tokens = max(1, most_logits // len(self.weight))
        count = math.ceil(tokens / most_tokens)
        return [slice(tokens * index // count, tokens * (index + 1) // count) for index in range(count)]

    def reserve_memory_for_loss(self, tokens: int) -> list[Tensor]:
        """Untouched memory for the two large tensors of `loss`: a chunk of logits, and the weight's gradient."""
        vocabulary = len(self.weight)
        logits = torch.empty(min(tokens, CPU_CHUNK_LOGITS // vocabulary) + 1, vocabulary)
        return [logits, torch.empty(self.weight.shape)] if self.linear.weight.requires_grad else [logits]

    @torch.no_grad()
    def statistics(self, hidden: Tensor, targets: Tensor, needs_entropy: bool = False) -> tuple[Tensor, Tensor | None]:
        """The targets' log-probabilities and, if asked for, the entropies."""
        logprobs, entropies = [], []
        for span in self.chunks(len(hidden)):
            softmax = self.softmax(self.products(hidden[span]), targets[span], needs_entropy)
            logprobs.append(softmax.logprobs)
            if softmax.entropy is not None:
                entropies.append(softmax.entropy)
            del softmax  # Or its logits would stand beside the next chunk's.
        return torch.cat(logprobs), torch.cat(entropies) if needs_entropy else None

    def loss(self, hidden: Tensor, targets: Tensor, objective: TokenLoss) -> tuple[Tensor, Tensor]:
        """The objective's value, ready for `backward`, and the targets' log-probabilities."""
        return _FusedLoss.apply(hidden, self.linear.weight, self.linear.bias, self, targets, objective)


@torch.enable_grad()
def _slopes(objective: TokenLoss, logprobs: Tensor, entropy: Tensor | None, span: slice) -> tuple[Tensor, ...]:
    """The loss, then its derivative by each log-probability and, if it uses them, by each entropy."""
    inputs = [tensor.detach().requires_grad_() for tensor in (logprobs, entropy) if tensor is not None]
    loss = objective.loss(inputs[0], None if entropy is None else inputs[1], span)
    return (loss.detach(), *torch.autograd.grad(loss, inputs, materialize_grads=True))


def _in_units(values: Tensor, unit: Tensor | None) -> Tensor:
    """Undoes the scaling of the slopes in fp16."""
    return values if unit is None else values.mul_(unit)


class _FusedLoss(torch.autograd.Function):
    """Takes each chunk's gradient while its logits are at hand, so they are neither kept nor computed again."""

    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        head: LmHead,
        targets: Tensor,
        objective: TokenLoss,
    ) -> tuple[Tensor, Tensor]:
        grad_hidden = torch.empty_like(hidden, dtype=torch.float32)
        grad_weight = torch.zeros_like(weight, dtype=torch.float32) if ctx.needs_input_grad[1] else None
        grad_bias = weight.new_zeros(len(weight), dtype=torch.float32) if ctx.needs_input_grad[2] else None
        logprobs = hidden.new_empty(len(hidden), dtype=torch.float32)
        total = logprobs.new_zeros(())
        vocabulary_loss = objective.vocabulary_loss
        chunks = head.chunks(len(hidden), VOCABULARY_LOSS_TENSORS if vocabulary_loss else 1)
        in_one_pass = objective.per_token or len(chunks) == 1
        if not in_one_pass:
            first_pass = head.statistics(hidden, targets, objective.needs_entropy)
            total, *all_slopes = _slopes(objective, *first_pass, slice(None))

        for span in chunks:
            products = head.products(hidden[span])
            further: list[Tensor] = []  # The vocabulary loss's slope by the products, if there is one.
            if vocabulary_loss:
                loss, *further = head.vocabulary_slopes(products, partial(vocabulary_loss, span))
                total += loss
            softmax = head.softmax(products, targets[span], objective.needs_entropy)
            del products
            logprobs[span] = softmax.logprobs
            if in_one_pass:
                loss, *slopes = _slopes(objective, softmax.logprobs, softmax.entropy, span)
                total += loss
            else:
                slopes = [slope[span] for slope in all_slopes]

            unit = None
            if head.weight.dtype == torch.float16:
                largest = torch.stack([slope.abs().max() for slope in slopes + further]).max()
                unit = largest.clamp(min=1e-30) / FP16_SLOPE
                slopes, further = ([slope / unit for slope in kind] for kind in (slopes, further))
            grad_products = softmax.gradient(slopes, head.weight.dtype)
            del softmax
            if further:
                grad_products += further.pop()
            grad_hidden[span] = _in_units(float_product(grad_products, head.weight), unit)
            if grad_bias is not None:
                grad_bias += _in_units(grad_products.sum(0, dtype=torch.float32), unit)
            if grad_weight is not None and unit is None:
                add_product(grad_weight, grad_products.T, hidden[span].to(grad_products.dtype))
            elif grad_weight is not None:
                grad_weight += _in_units(float_product(grad_products.T, hidden[span].half()), unit)
            del grad_products  # Or it would stand beside the next chunk's logits.

        ctx.grads = [grad_hidden, grad_weight, grad_bias]
        ctx.mark_non_differentiable(logprobs)
        return total, logprobs

    @staticmethod
    def backward(ctx: Any, grad_loss: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
        grads, ctx.grads = ctx.grads, None
        scaled = [None if grad is None else grad.mul_(grad_loss) for grad in grads]
        return (*scaled, None, None, None)


def choose_softmax(device: torch.device, dtype: torch.dtype) -> type[Softmax]:
    """Triton's on a GPU, if it agrees with torch's."""
    check = partial(_softmax_problem, device, dtype)
    if device.type == "cuda" and verify(check, otherwise="Computing the output layer without Triton's softmax"):
        return _triton_softmax()
    return Softmax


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
        softmax = kind(products.clone(), Scaling(0.5, 4.0, 0.7), targets, needs_entropy=True)
        assert softmax.entropy is not None
        return [softmax.logprobs, softmax.entropy, softmax.gradient(slopes, dtype)]

    return kernel_disagreement(results(_triton_softmax()), results(Softmax), dtype)
