"""Matrix products. Where torch's own are slower on a CPU, they go through oneDNN in float32, and Numba in bf16."""

from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable
from transformers.pytorch_utils import Conv1D

from rlhf.kernels.sizes import PANEL

SLAB_ROWS = 2048
LEAST_SIDE = 128
"""A smaller weight gains less than loading Numba's kernel costs."""
ONEDNN_USUAL_ROWS = 32
"""The batch size for which oneDNN lays a weight out."""


@cache
def prefers_onednn() -> bool:
    """MKL is slower on AMD's processors with AVX-512. Timing both could make a resumed run round differently."""
    with suppress(OSError, AttributeError, RuntimeError):
        has_avx512 = torch.backends.cpu.get_cpu_capability() == "AVX512"
        return has_avx512 and "AuthenticAMD" in Path("/proc/cpuinfo").read_text() and _onednn_is_right()
    return False


def _onednn_is_right() -> bool:
    """The operator is not public, so it is tried on both layouts of a matrix."""
    left, right = torch.arange(12.0).view(3, 4), torch.arange(20.0).view(4, 5)
    layouts = (right, right.T.contiguous().T)
    return all(torch.equal(_onednn(left, matrix, None), left @ right) for matrix in layouts)


def _onednn(left: Tensor, right: Tensor, bias: Tensor | None) -> Tensor:
    dense = right.T if right.is_contiguous() else right.T.contiguous()  # Other strides get a very slow kernel.
    bias = None if bias is None else bias.contiguous()
    return torch.ops.mkldnn._linear_pointwise(left, dense, bias, "none", [], "")


def _suits_onednn(left: Tensor, right: Tensor) -> bool:
    if torch.compiler.is_compiling():  # It cannot follow a product into oneDNN.
        return False
    is_plain = left.is_cpu and left.dtype == right.dtype == torch.float32 and left.numel() > 0
    return is_plain and not torch.is_autocast_enabled("cpu") and prefers_onednn()


@cache
def _prefers_numba() -> bool:
    """Whether it is the faster in bf16, and right in each layout on numbers that need no rounding."""
    from rlhf.kernels.numba.products import is_fastest

    if not is_fastest(torch.bfloat16):
        return False
    square = torch.randint(-4, 5, (PANEL, PANEL), generator=torch.Generator().manual_seed(0), device="cpu")
    sides = ((square, square.T), (square.T, square))
    return all(_numba(left.bfloat16(), right.bfloat16()).long().equal(left @ right) for left, right in sides)


def _numba(left: Tensor, right: Tensor, dtype: torch.dtype = torch.float32, total: Tensor | None = None) -> Tensor:
    """A new result in `dtype`, unless it is added to `total`."""
    from rlhf.kernels.numba.bf16_products import multiply

    result = left.new_empty(len(left), right.shape[1], dtype=dtype) if total is None else total
    return multiply(left, right, result, adds=total is not None)


def _suits_numba(left: Tensor, right: Tensor) -> bool:
    """It works in whole panels along a weight's two sides. Tokens are either the left's rows, or summed over."""
    if torch.compiler.is_compiling() or not left.is_cpu or left.dtype != torch.bfloat16 or not left.numel():
        return False
    if left.shape[1] != len(right) or right.dtype not in (torch.bfloat16, torch.float32):
        return False
    has_token_rows = left.is_contiguous() and (right.is_contiguous() or right.T.is_contiguous())
    sums_over_tokens = left.T.is_contiguous() and right.is_contiguous()
    sides = right.shape if has_token_rows else (len(left), right.shape[1])
    has_panels = all(side % PANEL == 0 and side >= LEAST_SIDE for side in sides)
    return (has_token_rows or sums_over_tokens) and has_panels and _prefers_numba()


def product(left: Tensor, right: Tensor) -> Tensor:
    """`left @ right` for two matrices."""
    return _Affine.apply(left, right, None) if _suits_onednn(left, right) else left @ right


def float_product(left: Tensor, right: Tensor) -> Tensor:
    """`left @ right` in float32. From 16-bit inputs, a GPU can skip rounding the result to 16 bits."""
    if left.is_cuda and left.dtype != torch.float32:
        return torch.mm(left, right, out_dtype=torch.float32)
    if left.dtype == torch.float16:  # The result could overflow.
        return left.float() @ right.float()
    return _numba(left, right) if _suits_numba(left, right) else product(left, right).float()


def linear_onto(addend: Tensor, rows: Tensor, weight: Tensor) -> Tensor:
    """`addend + rows @ weight.T` for a frozen weight. It is rounded once, so that a small addend counts on average."""
    if weight.is_contiguous() and _suits_numba(rows, weight.T):
        return _NumbaLinear.apply(rows, weight, addend)
    if rows.is_cuda and rows.dtype != torch.float32:
        return _SummedInFloat32.apply(addend, rows, weight.to(rows.dtype))
    return torch.addmm(addend, rows, weight.T)


class _SummedInFloat32(torch.autograd.Function):
    """A GPU's `addmm` may round the product before it adds, as an H100's does, and so does compiled code."""

    @staticmethod
    def forward(ctx: Any, addend: Tensor, rows: Tensor, weight: Tensor) -> Tensor:
        ctx.save_for_backward(weight)
        return float_product(rows, weight.T).add_(addend).to(rows.dtype)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (weight,) = ctx.saved_tensors
        return grad, grad @ weight if ctx.needs_input_grad[1] else None, None


def add_product(total: Tensor, left: Tensor, right: Tensor) -> None:
    """`total += left @ right`, with no second tensor of that size and no gradient."""
    if _suits_onednn(left, right):
        for total_rows, left_rows in zip(total.split(SLAB_ROWS), left.split(SLAB_ROWS), strict=True):
            total_rows += _onednn(left_rows, right, None)
    elif total.is_contiguous() and _suits_numba(left, right):
        _numba(left, right, total=total)
    elif left.dtype == total.dtype:
        total.addmm_(left, right)
    elif left.is_cuda:
        torch.addmm(total, left, right, out_dtype=total.dtype, out=total)
    else:
        total += left @ right


class PackedMatrix:
    """A linear layer's weight and bias, laid out for products with few rows on a CPU. oneDNN does that here."""

    def __init__(self, weight: Tensor, bias: Tensor | None) -> None:
        self._weight = torch.ops.mkldnn._reorder_linear_weight(weight.contiguous(), ONEDNN_USUAL_ROWS)
        self._bias = bias

    def unpacked(self) -> Tensor:
        return self._weight.to_dense()

    def apply(self, inputs: Tensor, dtype: torch.dtype | None = None) -> Tensor:
        """`dtype` is the result's, if it is not to be the weight's."""
        result = torch.ops.mkldnn._linear_pointwise(
            inputs.to(self._weight.dtype), self._weight, self._bias, "none", [], ""
        )
        return result.to(dtype) if dtype else result

    def add_to(self, total: Tensor, inputs: Tensor) -> Tensor:
        return total.add_(self.apply(inputs))


def onednn_packing(dtype: torch.dtype) -> type[PackedMatrix] | None:
    if not torch.backends.mkldnn.is_available():
        return None
    is_supported = dtype == torch.float32 or (dtype == torch.bfloat16 and torch.ops.mkldnn._is_mkldnn_bf16_supported())
    return PackedMatrix if is_supported else None


class CpuLinear(nn.Linear):
    def forward(self, input: Tensor) -> Tensor:
        weight = self.weight
        if _suits_onednn(input, weight):
            return _affine(input, weight.T, self.bias)
        if torch.is_autocast_enabled("cpu") and torch.get_autocast_dtype("cpu") == torch.bfloat16:
            rows = input.reshape(-1, input.shape[-1]).bfloat16()
            if weight.is_contiguous() and _suits_numba(rows, weight.T):
                bias = None if self.bias is None else self.bias.bfloat16().expand(len(rows), -1)
                return _NumbaLinear.apply(rows, weight, bias).view(*input.shape[:-1], -1)
        return nn.functional.linear(input, weight, self.bias)


class NarrowLinear(nn.Linear):
    """A frozen float32 layer that keeps its matrix in bf16, and widens it for whoever reads it."""

    @property
    def weight(self) -> Tensor:  # type: ignore[override]
        return cast(Tensor, self._parameters["weight"]).float()


class NarrowCpuLinear(NarrowLinear, CpuLinear):
    pass


class CpuConv1D(Conv1D):
    def forward(self, x: Tensor) -> Tensor:
        if not _suits_onednn(x, self.weight):
            return super().forward(x)
        return _affine(x, self.weight, self.bias)


CPU_LAYERS: dict[type[nn.Module], type[nn.Module]] = {nn.Linear: CpuLinear, Conv1D: CpuConv1D}
NARROW_LAYERS: dict[type[nn.Module], type[nn.Module]] = {nn.Linear: NarrowLinear, CpuLinear: NarrowCpuLinear}


def use_faster_products(model: nn.Module) -> None:
    """Changes the linear layers' class, which leaves their weights and names as they are."""
    if prefers_onednn():
        for module in model.modules():
            module.__class__ = CPU_LAYERS.get(type(module), type(module))


def narrow_where_exact(frozen: nn.Module) -> None:
    """Most checkpoints are in bf16, so this halves a float32 model that is only read, and changes none of its bits."""
    for layer in frozen.modules():
        if type(layer) in NARROW_LAYERS:
            weight = cast(nn.Linear, layer).weight
            if (narrow := weight.bfloat16()).float().equal(weight):
                layer.weight = nn.Parameter(narrow, requires_grad=False)
                layer.__class__ = NARROW_LAYERS[type(layer)]


def _affine(inputs: Tensor, matrix: Tensor, bias: Tensor | None) -> Tensor:
    rows = inputs.reshape(-1, inputs.shape[-1])
    return _Affine.apply(rows, matrix, bias).view(*inputs.shape[:-1], -1)


class _Affine(torch.autograd.Function):
    """`inputs @ matrix + bias`."""

    @staticmethod
    def forward(ctx: Any, inputs: Tensor, matrix: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(inputs if ctx.needs_input_grad[1] else None, matrix)
        return _onednn(inputs, matrix, bias)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        inputs, matrix = ctx.saved_tensors
        grad_inputs = product(grad, matrix.T) if ctx.needs_input_grad[0] else None
        grad_matrix = None
        if ctx.needs_input_grad[1]:  # Laid out as the weight is, or autograd would copy it.
            grad_matrix = product(inputs.T, grad) if matrix.is_contiguous() else product(grad.T, inputs).T
        grad_bias = grad.sum(0) if ctx.needs_input_grad[2] else None
        return grad_inputs, grad_matrix, grad_bias


class _NumbaLinear(torch.autograd.Function):
    """`addend + rows @ weight.T` in bf16. A float32 weight is never copied, and its gradient is not rounded."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, weight: Tensor, addend: Tensor | None) -> Tensor:
        ctx.save_for_backward(rows if ctx.needs_input_grad[1] else None, weight)
        total = None if addend is None else addend.clone(memory_format=torch.contiguous_format)
        return _numba(rows, weight.T, rows.dtype, total)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        rows, weight = ctx.saved_tensors
        grad = grad.contiguous()
        grad_rows = _numba(grad, weight, grad.dtype) if ctx.needs_input_grad[0] else None
        grad_weight = _numba(grad.T, rows, weight.dtype) if ctx.needs_input_grad[1] else None
        return grad_rows, grad_weight, grad if ctx.needs_input_grad[2] else None
