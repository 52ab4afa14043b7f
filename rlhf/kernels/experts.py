"""The products of a mixture of experts, on rows that are sorted by expert.

They are operators of torch's, so a compiled layer holds them whole, and their choice of a kernel compiles nothing anew.
"""

from itertools import pairwise
from typing import Any, Literal

import torch
import torch.nn.functional as F
from torch import Tensor

DECODING_TOKENS = 1024
"""Up to this many tokens a GPU never makes the host wait, so a CUDA graph can hold the step."""
FEW_ROWS = 48
"""Up to this many rows to an expert, reading the weights takes longer than multiplying, and small tiles are best."""


@torch.library.custom_op("rlhf::expert_product", mutates_args=())
def expert_product(inputs: Tensor, weights: Tensor, ends: Tensor, top_k: int, looped: bool) -> Tensor:
    """[rows, out], from inputs [rows, in] and weights [experts, out, in]. Expert e's rows stop before `ends[e]`.

    A token has `top_k` rows. `looped` asks for plain products, one expert after another.
    """
    inputs = inputs.contiguous()
    kernel = "loop" if looped else _fastest(inputs, weights.shape[1], top_k)
    if kernel == "grouped":
        return F.grouped_mm(inputs, weights.mT, offs=ends)
    if kernel == "triton":
        from rlhf.kernels.triton.experts import product

        return product(inputs, weights, ends)
    outputs = inputs.new_empty(len(inputs), weights.shape[1])
    for matrix, rows in zip(weights, _spans(ends), strict=True):
        torch.mm(inputs[rows], matrix.T, out=outputs[rows])
    return outputs


@torch.library.custom_op("rlhf::expert_weight_gradient", mutates_args=())
def _weight_gradient(upstream: Tensor, inputs: Tensor, ends: Tensor, top_k: int, looped: bool) -> Tensor:
    upstream, inputs = upstream.contiguous(), inputs.contiguous()
    kernel = "loop" if looped else _fastest(inputs, upstream.shape[1], top_k)
    if kernel == "grouped":
        return F.grouped_mm(upstream.T, inputs, offs=ends)
    if kernel == "triton":
        from rlhf.kernels.triton.experts import weight_gradient

        return weight_gradient(upstream, inputs, ends)
    gradient = inputs.new_empty(len(ends), upstream.shape[1], inputs.shape[1])
    for matrix, rows in zip(gradient, _spans(ends), strict=True):
        torch.mm(upstream[rows].T, inputs[rows], out=matrix)
    return gradient


def _fastest(inputs: Tensor, width: int, top_k: int) -> Literal["grouped", "triton", "loop"]:
    if not inputs.is_cuda:
        return "loop"
    generation, _ = torch.cuda.get_device_capability(inputs.device)
    is_aligned = width % 8 == 0 and inputs.shape[1] % 8 == 0
    if generation in (9, 10) and inputs.dtype == torch.bfloat16 and is_aligned:
        return "grouped"  # Anywhere else torch's grouped product is a loop that reads `ends` on the host.
    triton_has_tensor_cores = generation >= 8 and inputs.dtype != torch.float32
    if not triton_has_tensor_cores and len(inputs) > DECODING_TOKENS * top_k:
        return "loop"  # cuBLAS has them, which on many rows is worth a wait.
    return "triton"


def _spans(ends: Tensor) -> list[slice]:
    return [slice(start, end) for start, end in pairwise([0, *ends.tolist()])]


@expert_product.register_fake
def _empty_product(inputs: Tensor, weights: Tensor, *_: object) -> Tensor:
    return inputs.new_empty(inputs.shape[0], weights.shape[1])


@_weight_gradient.register_fake
def _empty_gradient(upstream: Tensor, inputs: Tensor, ends: Tensor, *_: object) -> Tensor:
    return inputs.new_empty(ends.shape[0], upstream.shape[1], inputs.shape[1])


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    rows, weights, ends, *ctx.options = inputs
    ctx.save_for_backward(rows if weights.requires_grad else None, weights, ends)


def _backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
    inputs, weights, ends = ctx.saved_tensors
    for_inputs = expert_product(upstream, weights.mT, ends, *ctx.options) if ctx.needs_input_grad[0] else None
    for_weights = _weight_gradient(upstream, inputs, ends, *ctx.options) if ctx.needs_input_grad[1] else None
    return for_inputs, for_weights, None, None, None


expert_product.register_autograd(_backward, setup_context=_save)
