"""Decoding on a CPU is many thin products with the same weights. oneDNN is far faster if it may lay those out
beforehand, and since each call has a fixed cost, the fewer calls the better."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from rlhf.models.lora import lora_change
from rlhf.models.products import ONEDNN_LAYERS

# Layers that usually read the same tensor. They may read different ones, but a model that changes it in place between
# the calls fails the sampler's check.
SIBLINGS = (("q_proj", "k_proj", "v_proj"), ("gate_proj", "up_proj"))
LINEAR_TYPES = {*ONEDNN_LAYERS, *ONEDNN_LAYERS.values()}  # Not subclasses, whose forward pass may do more.


@contextmanager
def packed_for_decoding(model: nn.Module, rows: int) -> Iterator[None]:
    """Linear layers answer from a packed copy of their present weights, with any LoRA adapter merged in."""
    groups = list(_linear_groups(model))
    try:
        for layers in groups:
            product = _PackedProduct(layers, rows)
            for index, layer in enumerate(layers):
                layer.forward = partial(product.output, index)
        yield
    finally:
        for layers in groups:
            for layer in layers:
                vars(layer).pop("forward", None)


def _base(layer: nn.Module) -> Any:
    return getattr(layer, "base_layer", layer)


def _linear_groups(module: nn.Module) -> Iterator[list[nn.Module]]:
    children = dict(module.named_children())
    linear = {name: child for name, child in children.items() if type(_base(child)) in LINEAR_TYPES}
    for name, child in children.items():
        if name not in linear:
            yield from _linear_groups(child)
    for names in SIBLINGS:
        if linear.keys() >= set(names) and len({_matrix(linear[name]).shape[1] for name in names}) == 1:
            yield [linear.pop(name) for name in names]
    yield from ([layer] for layer in linear.values())


def _matrix(layer: nn.Module) -> Tensor:
    """[outputs, inputs]."""
    base = _base(layer)
    return base.weight.T if isinstance(base, Conv1D) else base.weight


class _PackedProduct:
    """Several layers as one. The first to be called computes all outputs, and the others collect theirs."""

    def __init__(self, layers: list[nn.Module], rows: int) -> None:
        matrices = [
            _matrix(layer) if layer is _base(layer) else _matrix(layer) + lora_change(layer) for layer in layers
        ]
        self.widths = [len(matrix) for matrix in matrices]
        joined = torch.cat(matrices) if len(matrices) > 1 else matrices[0].contiguous()
        self.weight = torch.ops.mkldnn._reorder_linear_weight(joined, rows)
        biases = [_base(layer).bias for layer in layers]
        self.bias = None
        if any(bias is not None for bias in biases):
            pairs = zip(biases, self.widths, strict=True)
            self.bias = torch.cat([joined.new_zeros(width) if bias is None else bias for bias, width in pairs])
        self._inputs: Tensor | None = None
        self._waiting: dict[int, Tensor] = {}

    def output(self, index: int, inputs: Tensor) -> Tensor:
        if len(self.widths) == 1:
            return _packed_linear(self.weight, self.bias, inputs)
        if inputs is not self._inputs or index not in self._waiting:
            self._waiting = dict(enumerate(_packed_linear(self.weight, self.bias, inputs).split(self.widths, -1)))
        output = self._waiting.pop(index)
        self._inputs = inputs if self._waiting else None
        return output


def _packed_linear(weight: Tensor, bias: Tensor | None, inputs: Tensor) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise(inputs, weight, bias, "none", [], "")
