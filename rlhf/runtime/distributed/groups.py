"""Splits the launched processes into trainers and samplers, and carries messages and weights between them."""

import functools
from collections.abc import Mapping
from datetime import timedelta
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from rlhf.errors import UserError
from rlhf.runtime.distributed.failures import outlive
from rlhf.runtime.distributed.parallel import whole
from rlhf.runtime.distributed.processes import COLLECTIVE_TIMEOUT, Processes

BUCKET_BYTES = 2**28
"""The most that is sent at once, unless one weight is larger."""
ROLL_CALL = timedelta(seconds=15)
"""How long a process that has failed waits for the rest of its team to fail too."""


class Bucket(NamedTuple):
    """Weights that travel as one tensor."""

    dtype: torch.dtype
    names: list[str]


class ProcessGroups:
    """The last `samplers` ranks sample, and the others train. Every process makes one together."""

    def __init__(self, samplers: int, device: str) -> None:
        world = Processes(device)
        if samplers >= world.count:
            raise UserError(
                f"rollout.processes={samplers} leaves none of the {world.count} launched processes to train. Launch "
                f"more, as with `accelerate launch --num_processes {samplers + 1}`, or set rollout.processes=0."
            )
        self.first_sampler = world.count - samplers
        self.is_sampler = world.rank >= self.first_sampler
        self._groups = groups = _TorchGroups(self.first_sampler, world.count)
        outlive(range(self.first_sampler, world.count))
        self.team = Processes(device, groups.teams[self.is_sampler])
        """The processes of this one's kind."""
        self.messages = Processes(device, groups.messages)
        """All processes. It is on the CPU, so a GPU is free while its process waits."""
        self.scores = Processes(device, groups.scores)
        """The same, for a second thread: scores travel while the samplers are busy with the next batch."""

    def send_weights(self, weights: Mapping[str, Tensor], buckets: list[Bucket]) -> None:
        """Every trainer calls this. Sharded weights are gathered one bucket at a time."""
        for dtype, names in buckets:
            parts = [whole(weights[name].detach().to(dtype)).flatten() for name in names]
            if self.team.is_main:
                dist.broadcast(torch.cat(parts), src=0, group=self._groups.weights)

    @torch.no_grad()
    def receive_weights(self, weights: Mapping[str, Tensor], buckets: list[Bucket], device: torch.device) -> None:
        """Every sampler calls this, with the tensors to fill."""
        for dtype, names in buckets:
            sizes = [weights[name].numel() for name in names]
            received = torch.empty(sum(sizes), dtype=dtype, device=device)
            dist.broadcast(received, src=0, group=self._groups.weights)
            for name, part in zip(names, received.split(sizes), strict=True):
                weights[name].copy_(part.view_as(weights[name]))

    def whole_team_failed(self) -> bool:
        """For a process that is handling an error. If not, the others are stuck where it left them."""
        try:
            dist.barrier(self._groups.roll_calls[self.is_sampler])
        except RuntimeError:
            return False
        return True


def plan_buckets(weights: Mapping[str, Tensor]) -> list[Bucket]:
    """From a sampler's weights, so that each travels in the dtype in which it is needed."""
    buckets: list[Bucket] = []
    filled = 0
    for name, weight in sorted(weights.items(), key=lambda pair: str(pair[1].dtype)):
        if not buckets or buckets[-1].dtype != weight.dtype or filled + weight.nbytes > BUCKET_BYTES:
            buckets.append(Bucket(weight.dtype, []))
            filled = 0
        buckets[-1].names.append(name)
        filled += weight.nbytes
    return buckets


@functools.cache  # The runs of a study share them.
class _TorchGroups:
    """Every process makes every group, in the same order, whether or not it is a member."""

    def __init__(self, first_sampler: int, count: int) -> None:
        trainers, samplers = list(range(first_sampler)), list(range(first_sampler, count))
        on_device = functools.partial(dist.new_group, timeout=COLLECTIVE_TIMEOUT)
        on_cpu = functools.partial(on_device, backend="gloo")
        self.messages = on_cpu(trainers + samplers)
        self.scores = on_cpu(trainers + samplers)
        self.weights = on_device([0, *samplers])
        self.teams = [on_device(team) for team in (trainers, samplers)]
        self.roll_calls = [on_cpu(team, timeout=ROLL_CALL) for team in (trainers, samplers)]
