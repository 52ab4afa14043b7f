"""A copy of a model's structure in which our own modules stand in for linear layers and norms."""

import copy
from collections.abc import Mapping
from typing import TypeVar

import torch
from torch import nn

from rlhf.kernels.decoding import Kernels
from rlhf.models.fusions import norm_formula
from rlhf.sampling.engine.fused.decoder_layer import FusedNorm
from rlhf.sampling.engine.fused.modules import Projection, is_linear

Module = TypeVar("Module", bound=nn.Module)
Part = TypeVar("Part", nn.Module, nn.Parameter)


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


def copy_with(module: Module, replacements: Mapping[Part, Part]) -> Module:
    """A copy in which these modules or weights are replaced. All other weights are shared with the original."""
    # deepcopy takes what its memo holds for an object as that object's copy.
    memo: dict[int, object] = {id(weight): weight for weight in module.parameters()}
    memo |= {id(old): new for old, new in replacements.items()}
    return copy.deepcopy(module, memo)


def load_stand_ins(
    module: nn.Module, dtype: torch.dtype, device: torch.device, *, may_share: bool, for_onednn: bool
) -> None:
    for part in module.modules():
        if isinstance(part, Projection):
            part.load(dtype, device, may_share=may_share, for_onednn=for_onednn)
        elif isinstance(part, FusedNorm):
            part.load(device)
