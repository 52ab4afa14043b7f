"""Data parallelism: whole copies of a model through DDP, or shards of it through FSDP2."""

import warnings
from collections.abc import Iterable

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor, distribute_tensor

from rlhf.runtime.distributed.processes import Processes
from rlhf.runtime.precision import rounded
from rlhf.runtime.runtime import Runtime


def whole(tensor: Tensor) -> Tensor:
    """A collective if the tensor is sharded: every process must ask for the same ones in the same order."""
    return (tensor.full_tensor() if isinstance(tensor, DTensor) else tensor).detach()


def local(tensor: Tensor) -> Tensor:
    """This process's shard."""
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor


def placed_like(full: Tensor, model: Tensor) -> Tensor:
    """`full` on the device of `model`, cut to this process's shard if that is sharded."""
    if isinstance(model, DTensor):
        return distribute_tensor(full.clone(), model.device_mesh, model.placements, src_data_rank=None)
    return full.to(model.device, copy=True)


def shard(module: nn.Module, layers: Iterable[nn.Module], runtime: Runtime, *, offload: bool = False) -> None:
    """Accelerate's FSDP plugin becomes DDP on a CPU. Calling torch directly makes the tested path the shipped."""
    from torch.distributed.device_mesh import DeviceMesh
    from torch.distributed.fsdp import CPUOffloadPolicy, MixedPrecisionPolicy, OffloadPolicy, fully_shard

    group = runtime.processes.group or torch.distributed.group.WORLD
    assert group is not None
    mesh = DeviceMesh.from_group(group, runtime.device.type)
    for unit in (*layers, module):
        # Trained weights become float32. Layer by layer, that never makes the whole model.
        for weight in unit.parameters():
            if weight.is_floating_point() and not isinstance(weight, DTensor):
                weight.data = rounded(weight.data, torch.float32 if weight.requires_grad else runtime.dtype)
        fully_shard(
            unit,
            mesh=mesh,
            reshard_after_forward=True,
            mp_policy=MixedPrecisionPolicy(runtime.dtype, reduce_dtype=torch.float32, cast_forward_inputs=False),
            offload_policy=CPUOffloadPolicy() if offload else OffloadPolicy(),
        )


class Replicas:
    """The model's own passes do not go through DDP, so they join no collective and a process can give one up.

    DDP would start to average during the last backward pass. If one process then ran out of memory, the others would
    wait for it for ever.
    """

    def __init__(self, module: nn.Module, processes: Processes) -> None:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "`broadcast_buffers` is deprecated")  # torch 2.11 has no other switch.
            # Not through Accelerate, which knows no group but that of all processes.
            self._ddp = nn.parallel.DistributedDataParallel(
                _ZeroLoss(module),
                process_group=processes.group,
                find_unused_parameters=True,  # It also keeps the buckets, and so the order of the sums, as they begin.
                broadcast_buffers=False,
                gradient_as_bucket_view=True,
            )

    def average_gradients(self) -> None:
        """Every process calls this together. From then on the gradients are views of DDP's buckets."""
        self._ddp().backward()


class _ZeroLoss(nn.Module):
    """Its backward pass adds nothing to any weight's gradient, and so tells DDP that each is ready."""

    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        self.module = module

    def forward(self) -> Tensor:
        return torch.stack([weight.sum() for weight in self.parameters() if weight.requires_grad]).sum() * 0
