"""A hybrid model's convolutions and scans over a layout, for the trainer.

In a compiled layer each is one operator, which leaves the layer in one piece whatever the tree of segments is.
"""

from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from rlhf.kernels.recomputing import recomputed_gradients
from rlhf.kernels.recurrence import (
    Branch,
    FastScan,
    Tree,
    fast_scan_dtype,
    fla_scan,
    outputs_from_nothing,
    recur_from_nothing,
)
from rlhf.kernels.types import Convolution, Recurrence, Scan
from rlhf.models.layout import Layout, branches_in


def packed_recur(layout: Layout, fast_scan: FastScan | None, call: Recurrence) -> Tensor:
    if torch.compiler.is_compiling():
        tensors = [tensor for tensor in call if tensor is not None]
        return _operator(layout.branch_table, tensors, fast_scan_dtype(call) if fast_scan else None)
    return recur_from_nothing(_tree(tuple(layout.branches), layout.ids.device), call, fast_scan)


@lru_cache(maxsize=1)
def _tree(branches: tuple[Branch, ...], device: torch.device) -> Tree:
    """All layers of a pass share it."""
    return Tree(branches, device)


def _call_of(tensors: list[Tensor]) -> Recurrence:
    if len(tensors) == len(Convolution._fields):
        return Convolution(*tensors)
    query, key, value, log_decay, *beta = tensors
    return Scan(query, key, value, log_decay, beta[0] if beta else None)


def _outputs(table: Tensor, tensors: list[Tensor], fast_dtype: torch.dtype | None) -> Tensor:
    tree = _tree(branches_in(table), tensors[0].device)
    outputs = outputs_from_nothing(tree, _call_of(tensors), fla_scan, fast_dtype)
    return outputs.to(fast_dtype or torch.float32).contiguous()


@torch.library.custom_op("rlhf::recur", mutates_args=())
def _operator(table: Tensor, tensors: list[Tensor], fast_dtype: torch.dtype | None) -> Tensor:
    return _outputs(table, tensors, fast_dtype)


@torch.library.custom_op("rlhf::recur_gradients", mutates_args=())
def _gradients(upstream: Tensor, table: Tensor, tensors: list[Tensor], fast_dtype: torch.dtype | None) -> list[Tensor]:
    return recomputed_gradients(lambda *leaves: _outputs(table, list(leaves), fast_dtype), tensors, upstream)


@_operator.register_fake
def _empty_output(table: Tensor, tensors: list[Tensor], fast_dtype: torch.dtype | None) -> Tensor:
    call = _call_of(tensors)
    like = call.inputs if isinstance(call, Convolution) else call.value
    return like.new_empty(like.shape, dtype=fast_dtype or torch.float32)


@_gradients.register_fake
def _empty_gradients(upstream: Tensor, table: Tensor, tensors: list[Tensor], *_: object) -> list[Tensor]:
    return [tensor.new_empty(tensor.shape) for tensor in tensors]


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    table, tensors, ctx.fast_dtype = inputs
    ctx.save_for_backward(table, *tensors)


def _backward(ctx: Any, upstream: Tensor) -> tuple[None, list[Tensor], None]:
    table, *tensors = ctx.saved_tensors
    return None, _gradients(upstream, table, tensors, ctx.fast_dtype), None


_operator.register_autograd(_backward, setup_context=_save)
