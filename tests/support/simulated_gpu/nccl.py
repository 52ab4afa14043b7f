"""NCCL, played by gloo. Only a group that was asked for as gloo's takes the CPU's tensors."""

from functools import wraps

import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d
from torch.utils._pytree import tree_leaves

COLLECTIVES = ("all_gather", "all_gather_into_tensor", "all_reduce", "broadcast", "reduce_scatter_tensor", "scatter")

_cpu_groups = []


def install():
    init_process_group, new_group = dist.init_process_group, dist.new_group

    def init_over_gloo(backend=None, device_id=None, **options):
        init_process_group("gloo", **options)
        if backend == "gloo":
            _cpu_groups.extend([None, dist.group.WORLD])

    def new_group_over_gloo(ranks=None, backend=None, **options):
        group = new_group(ranks, backend="gloo", **options)
        if backend == "gloo":
            _cpu_groups.append(group)
        return group

    dist.init_process_group, dist.new_group = init_over_gloo, new_group_over_gloo
    # Pickled objects travel through the device's memory, as under NCCL.
    distributed_c10d._get_object_coll_device = lambda group=None: "cpu" if group in _cpu_groups else "cuda"
    dist.Logger.set_runtime_stats_and_log = lambda _: None  # DDP would time itself with the driver's events.
    for name in COLLECTIVES:
        setattr(dist, name, _refusing_cpu_tensors(getattr(dist, name)))


def _refusing_cpu_tensors(collective):
    @wraps(collective)
    def checked(*args, **kwargs):
        arguments = tree_leaves((args, kwargs))
        group = next((one for one in arguments if isinstance(one, dist.ProcessGroup)), None)
        if group not in _cpu_groups and any(isinstance(one, torch.Tensor) and one.is_cpu for one in arguments):
            raise RuntimeError("No backend type associated with device type cpu")
        return collective(*args, **kwargs)

    return checked
