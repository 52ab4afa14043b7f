"""Cheaper layers: fused ones, whose weights keep their names, and ones that hold fewer activations."""

from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, suppress
from functools import partial
from inspect import signature
from types import MethodType
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint
from transformers.activations import NewGELUActivation


def fuse_layers(model: nn.Module, *, norms: bool) -> None:
    for module in list(model.modules()):
        for name, child in module.named_children():
            if isinstance(child, NewGELUActivation):
                setattr(module, name, nn.GELU(approximate="tanh"))
            formula = norm_formula(child) if norms else None
            if formula and not formula.offset:
                setattr(module, name, FusedRmsNorm(child.get_parameter("weight"), formula.eps))


class NormFormula(NamedTuple):
    """An RMS norm that multiplies by `offset + weight`."""

    eps: float
    offset: float


@torch.no_grad()
def norm_formula(module: nn.Module) -> NormFormula | None:
    """Every architecture has its own class, and some another formula, so a stand-in has to give the same outputs."""
    if isinstance(module, FusedRmsNorm):
        return NormFormula(module.eps, 0.0)
    eps = getattr(module, "variance_epsilon", None) or getattr(module, "eps", None)
    weights = dict(module.named_parameters())
    if not type(module).__name__.endswith("RMSNorm") or not eps or list(weights) != ["weight"]:
        return None
    if weights["weight"].dim() != 1 or len(signature(module.forward).parameters) != 1:
        return None
    generator = torch.Generator().manual_seed(0)
    width = len(weights["weight"])
    weight = torch.rand(width, generator=generator) + 0.5
    # The small row shows where epsilon goes, and the large one any clamp.
    sizes = torch.tensor([eps**0.5, 1.0, 1e4])[:, None]
    probe = (torch.randn(1, 3, width, generator=generator) + 0.5) * sizes
    with suppress(RuntimeError, ValueError):
        output = torch.func.functional_call(module, {"weight": weight}, probe.clone())
        for offset in (0.0, 1.0):
            ours = normalised(probe, offset + weight, _inverse_rms(probe, eps))
            if torch.allclose(ours, output, rtol=1e-5, atol=0):
                return NormFormula(eps, offset)
    return None


class FusedRmsNorm(nn.Module):
    """For float32 on a CPU, where torch's own is not fused."""

    def __init__(self, weight: nn.Parameter, eps: float) -> None:
        super().__init__()
        self.weight, self.eps = weight, eps

    def forward(self, hidden: Tensor) -> Tensor:
        if torch.compiler.is_compiling():  # torch 2.11 traces RmsNormFunction to a gradient of zero, with no error.
            return torch.rms_norm(hidden, self.weight.shape, self.weight, self.eps)
        if torch.is_grad_enabled():
            return RmsNormFunction.apply(hidden, self.weight, self.eps)
        return normalised(hidden, self.weight, _inverse_rms(hidden, self.eps))


def _inverse_rms(hidden: Tensor, eps: float) -> Tensor:
    length = torch.linalg.vector_norm(hidden, dim=-1, keepdim=True)
    return length.square_().div_(hidden.shape[-1]).add_(eps).rsqrt_()


def normalised(hidden: Tensor, weight: Tensor, inverse_rms: Tensor) -> Tensor:
    return (hidden * inverse_rms).mul_(weight)


class RmsNormFunction(torch.autograd.Function):
    """What it saves are the arguments of `normalised`, so its output need not be kept."""

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor, eps: float) -> Tensor:
        inverse_rms = _inverse_rms(hidden, eps)
        ctx.save_for_backward(hidden, weight, inverse_rms)
        return normalised(hidden, weight, inverse_rms)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        # With r the inverse RMS over n values: d hidden = r (grad weight - hidden r^2 sum(grad weight hidden) / n).
        hidden, weight, inverse_rms = ctx.saved_tensors
        product = grad * hidden
        grad_weight = inverse_rms.flatten() @ product.reshape(-1, len(weight)) if ctx.needs_input_grad[1] else None
        along = (product @ weight)[..., None] * inverse_rms.square() / len(weight)
        grad_hidden = torch.mul(grad, weight, out=product).addcmul_(hidden, along, value=-1).mul_(inverse_rms)
        return grad_hidden, grad_weight, None


def rebuild_cheap_activations() -> AbstractContextManager[None]:
    """Keeps no elementwise product, SiLU or RMS norm whose inputs autograd keeps anyway, but computes it again.

    In a gated-MLP transformer these are nearly half of all activations. No matrix product is repeated.
    """
    return torch.autograd.graph.saved_tensors_hooks(_pack, _unpack)


def _pack(tensor: Tensor) -> Tensor | Callable[[], Tensor]:
    """What autograd holds in place of the tensor: a function that makes it again, if there is a cheap one."""
    source = tensor if tensor._base is None else tensor._base
    rebuild = _recipe(source.grad_fn) if source.is_contiguous() else None
    if rebuild is None:
        return tensor.detach()
    view = (tensor.size(), tensor.stride(), tensor.storage_offset())
    return lambda: rebuild().contiguous().as_strided(*view)


def _unpack(packed: Tensor | Callable[[], Tensor]) -> Tensor:
    return packed if isinstance(packed, Tensor) else packed()


def _recipe(node: Any) -> Callable[[], Tensor] | None:
    """How to compute an autograd node's output from what the node saves. Each kind has attributes of its own."""
    kind = type(node).__name__
    if kind == "SiluBackward0":
        return lambda: F.silu(node._saved_self)
    if kind == "RmsNormFunctionBackward":
        return lambda: normalised(*node.saved_tensors)
    # A product keeps both factors only if both need a gradient.
    if kind == "MulBackward0" and all(source is not None for source, _ in node.next_functions):
        return lambda: node._saved_self * node._saved_other
    return None


def checkpoint_layers(layers: Iterable[nn.Module]) -> None:
    """Keeps only each layer's input. transformers' own switch needs training mode, which would turn dropout on."""
    for layer in layers:
        if hasattr(layer, "inner_forward"):
            continue
        vars(layer)["inner_forward"] = layer.forward
        # A method, since the compiler tells other callables apart, and would compile each layer around its own MLP.
        layer.forward = MethodType(_checkpointed, layer)


def _checkpointed(layer: Any, *args: object, **kwargs: object) -> object:
    forward = layer.inner_forward
    if not torch.is_grad_enabled():
        return forward(*args, **kwargs)
    # With the generator's state, LoRA's dropout draws the same masks the second time.
    return checkpoint(partial(forward, **kwargs), *args, use_reentrant=False, preserve_rng_state=True)
