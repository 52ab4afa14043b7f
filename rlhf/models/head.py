"""Log-probabilities from hidden states, in chunks, so that memory never holds tokens x vocabulary."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from rlhf.models.products import add_product, product

# Logits per chunk. Large enough for efficient products; on a CPU, small enough to matter little beside the weights.
CPU_CHUNK_LOGITS = 2**24
GPU_CHUNK_LOGITS = 2**27


@dataclass(frozen=True)
class Objective:
    """A loss on a micro-batch's target tokens."""

    loss: Callable[[Tensor, Tensor | None, slice], Tensor]
    """(log-probabilities, entropies, which of the tokens these are) -> their summed loss."""
    needs_entropy: bool = False
    per_token: bool = True
    """False if a token's loss depends on other tokens, which costs a second pass over the head."""


def float_product(left: Tensor, right: Tensor) -> Tensor:
    """`left @ right` in float32. From bf16 inputs, a GPU can skip rounding the result to bf16."""
    if left.dtype == torch.float32 or not left.is_cuda:
        return (left @ right).float()
    flat = torch.bmm(left.reshape(-1, *left.shape[-2:]), right.reshape(-1, *right.shape[-2:]), out_dtype=torch.float32)
    return flat.view(*left.shape[:-1], -1)


def token_statistics(distribution: Tensor, targets: Tensor, needs_entropy: bool) -> tuple[Tensor, Tensor | None]:
    """Each target's log-probability, and the entropy, from log-probabilities over the vocabulary."""
    entropy = -(distribution.exp() * distribution.clamp(min=-1e4)).sum(-1) if needs_entropy else None
    return distribution.gather(1, targets[:, None]).squeeze(1), entropy


class Head:
    """A model's output layer with its logit scale and soft cap, for one pass at the current weights."""

    def __init__(self, model: Any, dtype: torch.dtype, temperature: float) -> None:
        config = model.config.get_text_config()
        self.linear: nn.Linear = model.get_output_embeddings()
        self.weight = self.linear.weight.detach().to(dtype)
        self.scale = (getattr(config, "logit_scale", None) or 1) / (getattr(config, "logits_scaling", None) or 1)
        self.softcap: float | None = getattr(config, "final_logit_softcapping", None)
        self.temperature = temperature

    def logits(self, hidden: Tensor) -> Tensor:
        """[tokens, vocabulary] in float32, divided by the temperature. No gradient flows through this."""
        if self.weight.dtype == self.linear.weight.dtype == torch.float32:
            logits = self.linear(hidden)  # Through the module, whose weights the sampler may have packed.
        else:
            logits = float_product(hidden.to(self.weight.dtype), self.weight.T)
            if self.linear.bias is not None:
                logits += self.linear.bias
        if self.softcap:
            return logits.mul_(self.scale / self.softcap).tanh_().mul_(self.softcap / self.temperature)
        return logits if self.scale == self.temperature else logits.mul_(self.scale / self.temperature)

    def chunks(self, tokens: int) -> list[slice]:
        most = max(1, (GPU_CHUNK_LOGITS if self.weight.is_cuda else CPU_CHUNK_LOGITS) // len(self.weight))
        count = -(-tokens // most)
        return [slice(tokens * index // count, tokens * (index + 1) // count) for index in range(count)]

    def room_for_loss(self, tokens: int) -> list[Tensor]:
        """Untouched memory for the two large tensors of `loss`: a chunk of logits, and the weight's gradient."""
        logits = torch.empty(min(tokens, CPU_CHUNK_LOGITS // len(self.weight)) + 1, len(self.weight))
        return [logits, torch.empty(self.weight.shape)] if self.linear.weight.requires_grad else [logits]

    @torch.no_grad()
    def statistics(self, hidden: Tensor, targets: Tensor, needs_entropy: bool = False) -> tuple[Tensor, Tensor | None]:
        parts: list[Any] = [
            token_statistics(self.logits(hidden[span]).log_softmax(-1), targets[span], needs_entropy)
            for span in self.chunks(len(hidden))
        ]
        logprobs, entropies = zip(*parts, strict=True)
        return torch.cat(logprobs), torch.cat(entropies) if needs_entropy else None

    def loss(self, hidden: Tensor, targets: Tensor, objective: Objective) -> tuple[Tensor, Tensor]:
        """The objective's value, ready for `backward`, and the targets' log-probabilities."""
        return _FusedLoss.apply(hidden, self.linear.weight, self.linear.bias, self, targets, objective)


@torch.enable_grad()
def _slopes(objective: Objective, logprobs: Tensor, entropy: Tensor | None, span: slice) -> tuple[Tensor, ...]:
    """The loss, then its derivative by each log-probability and, if it uses them, by each entropy."""
    inputs = [tensor.detach().requires_grad_() for tensor in (logprobs, entropy) if tensor is not None]
    loss = objective.loss(inputs[0], None if entropy is None else inputs[1], span)
    return (loss.detach(), *torch.autograd.grad(loss, inputs))


class _FusedLoss(torch.autograd.Function):
    """Takes each chunk's gradient while its logits are at hand, so they are neither kept nor computed again."""

    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, weight: Tensor, bias: Tensor | None, head: Head, targets: Tensor, objective: Objective
    ) -> tuple[Tensor, Tensor]:
        grad_hidden = torch.empty_like(hidden)
        grad_weight = torch.zeros_like(weight, dtype=torch.float32) if ctx.needs_input_grad[1] else None
        grad_bias = weight.new_zeros(len(weight), dtype=torch.float32) if ctx.needs_input_grad[2] else None
        logprobs = hidden.new_empty(len(hidden), dtype=torch.float32)
        total = logprobs.new_zeros(())
        if not objective.per_token:
            first_pass = head.statistics(hidden, targets, objective.needs_entropy)
            total, *all_slopes = _slopes(objective, *first_pass, slice(None))

        for span in head.chunks(len(hidden)):
            logits = head.logits(hidden[span])
            cap_slope = 1 - (logits * (head.temperature / head.softcap)).square_() if head.softcap else None
            distribution = torch.log_softmax(logits, -1, out=logits)
            logprobs[span], entropy = token_statistics(distribution, targets[span], objective.needs_entropy)
            if objective.per_token:
                loss, *slopes = _slopes(objective, logprobs[span], entropy, span)
                total += loss
            else:
                slopes = [slope[span] for slope in all_slopes]

            # d logprob / d logits = onehot - p, and d entropy / d logits = -p (log p + entropy).
            slopes = [slope[:, None] * (head.scale / head.temperature) for slope in slopes]
            factor = slopes[0] if entropy is None else (distribution + entropy[:, None]).mul_(slopes[1]).add_(slopes[0])
            grad_logits = distribution.exp_().mul_(-factor).scatter_add_(1, targets[span, None], slopes[0])
            if cap_slope is not None:
                grad_logits *= cap_slope
            if grad_bias is not None:
                grad_bias += grad_logits.sum(0)
            grad_logits = grad_logits.to(head.weight.dtype)
            grad_hidden[span] = product(grad_logits, head.weight)
            if grad_weight is not None and grad_logits.dtype == torch.float32:
                add_product(grad_weight, grad_logits.T, hidden[span])
            elif grad_weight is not None:
                grad_weight += float_product(grad_logits.T, hidden[span].to(grad_logits.dtype))
            del logits, distribution, grad_logits  # Or they would stand beside the next chunk's.

        ctx.grads = [grad_hidden, grad_weight, grad_bias]
        ctx.mark_non_differentiable(logprobs)
        return total, logprobs

    @staticmethod
    def backward(ctx: Any, grad_loss: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
        grads, ctx.grads = ctx.grads, None
        return (*(None if grad is None else grad.mul_(grad_loss) for grad in grads), None, None, None)
