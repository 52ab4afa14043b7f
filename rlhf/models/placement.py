"""Takes a loaded model to its device, its precision and its path."""

import copy
from typing import TypeVar

import torch
from torch import nn

from rlhf.kernels.products import use_faster_products
from rlhf.models.backbone import Backbone
from rlhf.models.fast_path import choose_path, in_float32
from rlhf.models.fusions import fuse_layers
from rlhf.models.head import choose_softmax
from rlhf.models.policy import Policy
from rlhf.models.scorer import Scorer
from rlhf.runtime.runtime import Runtime

M = TypeVar("M", bound=nn.Module)


def prepare_model(backbone: Backbone, runtime: Runtime, max_length: int, *, fast_path: bool = True) -> None:
    """Picks the model's path and precision. A model that is going to be sharded stays on the CPU until then."""
    if not runtime.sharded:
        backbone.to(runtime.device)
        backbone.device = runtime.device
    if fast_path and not (isinstance(backbone, Scorer) and not backbone.is_decoder):
        with in_float32(backbone):
            choose_path(backbone, max_length, runtime.device, runtime.dtype)
        if not all(runtime.processes.gather(backbone.uses_packing)):  # The processes must cut micro-batches alike.
            backbone.use_attention(None)
        is_cpu_float32 = (runtime.device.type, runtime.dtype) == ("cpu", torch.float32)
        fuse_layers(backbone, norms=backbone.uses_packing and is_cpu_float32)
        if isinstance(backbone, Policy) and backbone.chunked_head:
            backbone.softmax = choose_softmax(runtime.device, runtime.dtype)
        if is_cpu_float32:
            use_faster_products(backbone)
    backbone.device, backbone.compute_dtype = runtime.device, runtime.dtype


def frozen_copy(module: M, dtype: torch.dtype, device: torch.device | None = None) -> M:
    """Casts weights only: rotary frequencies and other buffers keep their precision."""
    weights = {
        id(weight): nn.Parameter(weight.detach().to(device or weight.device, dtype, copy=True), requires_grad=False)
        for weight in module.parameters()
    }
    duplicate = copy.deepcopy(module, weights)
    return duplicate if device is None else duplicate.to(device)


def freeze(backbone: Backbone, runtime: Runtime) -> None:
    """Shards or offloads a model that is only ever read, as the run asks."""
    backbone.requires_grad_(False)
    if runtime.sharded:
        runtime.shard(backbone, backbone.layers(), offload=runtime.offload_frozen)
    elif runtime.offload_frozen:
        backbone.cpu()
