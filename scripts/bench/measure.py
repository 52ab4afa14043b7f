"""What every benchmarked process records about itself."""

import resource
import sys
import time
from collections.abc import Callable
from functools import partial

import psutil
import torch


def seconds_since_launch() -> float:
    return time.time() - psutil.Process().create_time()


def peak_memory_gb() -> float:
    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit / 1e9


def matmul_gflops(size: int = 2048) -> float:
    """The best rate of one large float32 product in the faster library: the machine's limit, and a check on drift."""
    from rlhf.kernels.products import product  # Late, so that it is no part of the time to start.

    left, right, out = torch.randn(size, size), torch.randn(size, size), torch.empty(size, size)
    libraries: list[Callable[..., object]] = [partial(torch.mm, out=out), product]
    seconds = []
    for multiply in libraries * 8:
        start = time.perf_counter()
        multiply(left, right)
        seconds.append(time.perf_counter() - start)
    return 2 * size**3 / min(seconds) / 1e9
