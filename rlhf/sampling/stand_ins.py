"""A copy of a model's structure in which our own modules stand in for linear layers and norms."""

import copy
from collections.abc import Mapping
from typing import Any, TypeVar

import torch
from torch import nn

from rlhf.kernels.decoding import Kernels
from rlhf.models.fusions import norm_formula
from rlhf.sampling.fused_layer import FusedNorm
from rlhf.sampling.projection import Projection, is_linear

M = TypeVar("M", bound=nn.Module)


def stand_ins(module: nn.Module, kernels: Kernels) -> dict[nn.Module, nn.Module]:
    """For every linear layer and RMS norm within the module."""
    found: dict[nn.Module, nn.Module] = {}
    for child in module.children():
        if is_linear(child):
            found[child] = Projection([child])
        elif formula := norm_formula(child):
            found[child] = FusedNorm(child, formula, kernels)
        else:
            found |= stand_ins(child, kernels)
    return found


def mirror(module: M, replacements: Mapping[Any, Any]) -> M:
    """`replacements` is by module or weight. All other weights are shared with the original."""
    shared = {id(weight): weight for weight in module.parameters()}
    return copy.deepcopy(module, shared | {id(old): new for old, new in replacements.items()})


def load_stand_ins(
    module: nn.Module, dtype: torch.dtype, device: torch.device, *, may_share: bool, packs: bool
) -> None:
    for part in module.modules():
        if isinstance(part, Projection):
            part.load(dtype, device, may_share=may_share, packs=packs)
        elif isinstance(part, FusedNorm):
            part.load(device)
