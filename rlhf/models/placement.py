"""Takes a loaded model to its device, its precision and its path, and runs it over all processes."""

import copy
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from rlhf.kernels.products import use_faster_products
from rlhf.models.backbone import Backbone
from rlhf.models.fast_path import choose_path, in_float32, steady_length
from rlhf.models.fusions import fuse_layers
from rlhf.models.head import choose_softmax
from rlhf.models.packing import Example, MicroBatch, plan_micro_batches
from rlhf.models.policy import Policy
from rlhf.models.scorer import Scorer
from rlhf.runtime.runtime import Runtime

M = TypeVar("M", bound=nn.Module)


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
        batches = local_micro_batches(backbone, examples, runtime)
        # All passes are queued before any result is fetched, so a GPU does not wait for the host between them.
        outputs = [backbone([examples[index] for index in batch.indices]) for batch in batches]
    for batch, output in zip(batches, outputs, strict=True):
        if not batch.filler:
            parts = output.cpu().split([len(examples[index].read) for index in batch.indices])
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
