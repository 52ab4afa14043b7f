"""How much memory one process may use."""

import os
import resource
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import psutil
import torch


def memory_capacity(device: torch.device) -> float:
    """Bytes that one process may use. It ignores what is free just now, so that a run's plan is always the same."""
    if device.type == "cuda":
        return torch.cuda.get_device_properties(device).total_memory
    if device.type == "mps":
        return torch.mps.recommended_max_memory()
    machine = min([psutil.virtual_memory().total, *_cgroup_limits()])
    share = machine / int(os.environ.get("LOCAL_WORLD_SIZE", "1"))
    own = resource.getrlimit(resource.RLIMIT_DATA)[0]
    return share if own == resource.RLIM_INFINITY else min(share, own)


def _cgroup_limits(root: Path = Path("/")) -> Iterator[int]:
    """Of this process's group and of those above it, in either version of cgroups."""
    with suppress(OSError):
        for line in (root / "proc/self/cgroup").read_text().splitlines():
            _, controllers, group = line.split(":", 2)
            if controllers in ("", "memory"):
                own = Path(group.lstrip("/"))
                for folder in (own, *own.parents):
                    name = "memory.limit_in_bytes" if controllers else "memory.max"
                    with suppress(OSError, ValueError):  # A group without a limit says "max".
                        yield int((root / "sys/fs/cgroup" / controllers / folder / name).read_text())
