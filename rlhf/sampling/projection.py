"""Linear layers as the engine holds them: those that read one input joined, with any LoRA adapter merged in."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from rlhf.kernels.products import ONEDNN_LAYERS
from rlhf.runtime.tensors import whole

LINEAR_TYPES = {*ONEDNN_LAYERS, *ONEDNN_LAYERS.values()}  # Not subclasses, whose forward pass may do more.
PACKED_FOR_ROWS = 32


def is_linear(module: nn.Module | None) -> bool:
    return type(_base(module)) in LINEAR_TYPES


def output_width(layer: nn.Module) -> int:
    base = _base(layer)
    return base.nf if isinstance(base, Conv1D) else base.out_features


def _base(layer: nn.Module | None) -> Any:
    return getattr(layer, "base_layer", layer)


class Projection(nn.Module):
    """It has no weights until `load` takes them from the trainer's layers."""

    def __init__(self, sources: list[nn.Module]) -> None:
        super().__init__()
        self.sources = sources  # A list, so that they do not become its children.
        self.weight: Any = None
        self.bias: Tensor | None = None

    def load(self, dtype: torch.dtype, device: torch.device, *, may_share: bool, packs: bool) -> None:
        """Later calls write to the same addresses, unless it `packs`: oneDNN's own layout is faster on a CPU."""
        is_trained = any(weight.requires_grad for source in self.sources for weight in source.parameters())
        if self.weight is not None and not is_trained:
            return
        self.release()
        first = self.sources[0]
        is_as_wanted = len(self.sources) == 1 and first is _base(first) and _base(first).weight.dtype == dtype
        if may_share and is_as_wanted:
            self.weight, self.bias = _matrix(first), None if _base(first).bias is None else whole(first.bias)
        else:
            self._copy(dtype, device)
        if packs:
            self.weight = torch.ops.mkldnn._reorder_linear_weight(self.weight.contiguous(), PACKED_FOR_ROWS)

    def release(self) -> None:
        """A packed copy is made anew for every rollout, so the update can have its memory."""
        if self.weight is not None and self.weight.is_mkldnn:
            self.weight = self.bias = None

    def forward(self, inputs: Tensor) -> Tensor:
        if self.weight.is_mkldnn:
            return torch.ops.mkldnn._linear_pointwise(inputs, self.weight, self.bias, "none", [], "")
        return F.linear(inputs, self.weight, self.bias)

    def add_to(self, residual: Tensor, inputs: Tensor) -> Tensor:
        """In place, and if it can in the product's own launch."""
        if self.weight.is_mkldnn or self.bias is not None:
            return residual.add_(self(inputs))
        return residual.addmm_(inputs, self.weight.T)

    def _copy(self, dtype: torch.dtype, device: torch.device) -> None:
        start, outputs = 0, sum(map(output_width, self.sources))
        for source in self.sources:
            matrix, bias = _matrix(source), _base(source).bias
            if self.weight is None:
                self.weight = torch.empty(outputs, matrix.shape[1], dtype=dtype, device=device)
            own = slice(start, start + len(matrix))
            self.weight[own] = matrix if source is _base(source) else _merged(matrix.to(device), source)
            if bias is not None:
                self.bias = self.weight.new_zeros(outputs) if self.bias is None else self.bias
                self.bias[own] = whole(bias)
            start = own.stop


def _matrix(layer: nn.Module) -> Tensor:
    """[outputs, inputs], without any adapter."""
    base = _base(layer)
    return whole(base.weight).T if isinstance(base, Conv1D) else whole(base.weight)


def _merged(matrix: Tensor, layer: Any) -> Tensor:
    """In float32, so that the sum is rounded once."""
    up, down = (whole(part["default"].weight).to(matrix.device, torch.float32) for part in (layer.lora_B, layer.lora_A))
    return matrix.to(torch.float32, copy=True).addmm_(up, down, alpha=layer.scaling["default"])
