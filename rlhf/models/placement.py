"""Takes a loaded model to its device, its precision and its path, and runs it over all processes."""

import copy
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from rlhf.models.backbone import Backbone
from rlhf.models.fast_path import choose_path, in_float32, steady_length
from rlhf.models.fusions import fuse_layers
from rlhf.models.packing import Example, MicroBatch, plan_micro_batches
from rlhf.models.products import use_faster_products
from rlhf.models.scorer import Scorer
from rlhf.runtime.engine import Runtime

B = TypeVar("B", bound=Backbone)


def settle(backbone: Backbone, runtime: Runtime, max_length: int, *, fast_path: bool = True) -> None:
    """Picks the model's path and precision. A model that is going to be sharded stays on the CPU until then."""
    if not runtime.sharded:
        backbone.to(runtime.device)
        backbone.device = runtime.device
    if fast_path and not (isinstance(backbone, Scorer) and not backbone.is_decoder):
        with in_float32(backbone):
            choose_path(backbone, max_length, runtime.device, runtime.dtype)
        if not all(runtime.processes.gather(backbone.packed)):  # The processes must cut micro-batches alike.
            backbone.use_kernel(None)
        is_cpu_float32 = (runtime.device.type, runtime.dtype) == ("cpu", torch.float32)
        fuse_layers(backbone, norms=backbone.packed and is_cpu_float32)
        if is_cpu_float32:
            use_faster_products(backbone)
    backbone.device, backbone.compute_dtype = runtime.device, runtime.dtype


def compile_layers(backbone: Backbone) -> None:
    """Compiles each layer's norms and MLP. Attention stays outside, since its layout changes with every pass."""
    for layer in backbone.layers():
        for child in layer.children():
            if not any(hasattr(module, "layer_idx") for module in child.modules()):
                child.compile(dynamic=True)


def frozen_copy(backbone: B, dtype: torch.dtype, device: torch.device | None = None) -> B:
    """Casts weights only: rotary frequencies and other buffers keep their precision."""
    weights = {
        id(weight): nn.Parameter(weight.detach().to(device or weight.device, dtype, copy=True), requires_grad=False)
        for weight in backbone.parameters()
    }
    duplicate = copy.deepcopy(backbone, weights)
    return duplicate if device is None else duplicate.to(device)


def freeze(backbone: Backbone, runtime: Runtime) -> None:
    """Shards or offloads a model that is only ever read, as the run asks."""
    backbone.requires_grad_(False)
    if runtime.sharded:
        runtime.shard(backbone, backbone.layers(), offload=runtime.offload_frozen)
    elif runtime.offload_frozen:
        backbone.cpu()


def local_micro_batches(
    backbone: Backbone, examples: Sequence[Example], runtime: Runtime, together: int = 1
) -> list[MicroBatch]:
    """This process's share of examples that all processes hold."""
    plans = plan_micro_batches(
        examples,
        runtime.micro_batch_tokens,
        packed=backbone.packed,
        processes=runtime.processes.count,
        together=together,
        alone_past=steady_length(backbone.model.config),
    )
    return plans[runtime.processes.rank]


@torch.no_grad()
def infer(backbone: Backbone, examples: Sequence[Example], runtime: Runtime) -> list[Tensor]:
    """Each example's output, on the CPU. Every process calls this with the same examples and gets all results."""
    results: dict[int, Any] = {}
    with _on_device(backbone, runtime):
        for batch in local_micro_batches(backbone, examples, runtime):
            chosen = [examples[index] for index in batch.indices]
            output = backbone(chosen).cpu()
            if not batch.filler:
                parts = output.split([len(example.read) for example in chosen])
                results |= {index: part.numpy() for index, part in zip(batch.indices, parts, strict=True)}
    for share in runtime.processes.gather(results):
        results |= share
    return [torch.from_numpy(results[index]) for index in range(len(examples))]


@contextmanager
def _on_device(backbone: Backbone, runtime: Runtime) -> Iterator[None]:
    offloaded = not runtime.sharded and next(backbone.parameters()).device.type != runtime.device.type
    if offloaded:
        backbone.to(runtime.device)
    yield
    if offloaded:
        backbone.cpu()
