"""A hybrid model's convolutions and scans over a layout, for the trainer.

In a compiled layer each is one operator, which leaves the layer in one piece whatever the tree of segments is.
"""

import logging
from functools import lru_cache, partial
from importlib.util import find_spec
from typing import Any

import torch
import torch.nn.functional as F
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
from rlhf.models.packed.layout import Layout, branches_in
from rlhf.models.verify import find_problem, kernel_disagreement

logger = logging.getLogger(__name__)

# Three generations, in each of which a segment is longer than the kernels' chunk of 64. The first has more chunks than
# a loop has stages. The short one in the middle passes on much of the state that it was given.
PROOF_TREE = [
    Branch(200, None),
    Branch(66, 0),
    Branch(2, 0),
    Branch(65, 2),
    Branch(1, 2),
    Branch(5, None),
    Branch(9, 5),
]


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


_verdicts: dict[object, FastScan | None] = {}
"""The policy, the reference and a critic have the same scans, which need one proof and at most one warning."""


def choose_scan(calls: list[Recurrence], device: torch.device, dtype: torch.dtype) -> FastScan | None:
    """None is the plain scan."""
    scans = {_kind(call): call for call in calls if isinstance(call, Scan)}
    if not scans or device.type != "cuda" or dtype == torch.float32:
        return None
    case = (*scans, device, dtype)
    if case not in _verdicts:
        _verdicts[case] = _proven_scan(list(scans.values()), device, dtype)
    return _verdicts[case]


def _kind(call: Scan) -> tuple[object, ...]:
    return call.key.shape[1:], call.value.shape[1:], call.beta is None


def _proven_scan(calls: list[Scan], device: torch.device, dtype: torch.dtype) -> FastScan | None:
    if not find_spec("fla"):
        logger.warning(
            "This model trains faster with flash-linear-attention. In rlhf's folder, run: pip install '.[fla]'"
        )
        return None
    for call in calls:
        if problem := find_problem(partial(scan_problem, fla_scan, call, device, dtype)):
            logger.warning("Training with the slower, plain scan instead of flash-linear-attention's: %s.", problem)
            return None
    return fla_scan


@torch.enable_grad()
def scan_problem(fast_scan: FastScan, like: Scan, device: torch.device, dtype: torch.dtype) -> str | None:
    """Compares the outputs and every gradient with the plain scan's in float32."""
    tree = Tree(PROOF_TREE, device)
    generator = torch.Generator().manual_seed(0)

    def random(example: Tensor) -> Tensor:
        return torch.randn(tree.tokens, *example.shape[1:], generator=generator).to(device)

    query, key = (F.normalize(random(vectors), dim=-1) for vectors in (like.query, like.key))
    # Slowly, or a state that was lost between chunks or segments would hardly show.
    log_decay = -0.02 * random(like.log_decay).abs()
    beta = None if like.beta is None else random(like.beta).sigmoid()
    call = Scan(query, key, random(like.value), log_decay, beta)
    inputs = [tensor.requires_grad_() for tensor in call if tensor is not None]
    upstream = random(like.value)

    def results(outputs: Tensor) -> list[Tensor]:
        gradients = torch.autograd.grad(outputs.float(), inputs, upstream)
        # Apart, so that the long segments cannot hide a short one.
        return [*outputs.split([segment.length for segment in PROOF_TREE]), *gradients]

    return kernel_disagreement(results(fast_scan(tree, call, dtype)), results(recur_from_nothing(tree, call)), dtype)
