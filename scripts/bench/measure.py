"""What every benchmarked process records about itself."""

import resource
import sys
import timeit
from collections.abc import Callable
from functools import partial

import torch


def peak_memory_gb() -> float:
    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit / 1e9


def matmul_gflops(size: int = 2048, dtype: torch.dtype = torch.float32) -> float:
    """The best rate of one large product in the faster library: the machine's limit, and a check on drift."""
    from rlhf.kernels.products import product  # Late, so that it is no part of the time to start.

    left, right, out = torch.randn(3, size, size, dtype=dtype)
    libraries: list[Callable[..., object]] = [partial(torch.mm, out=out), product]
    seconds = min(_least_seconds(partial(multiply, left, right)) for multiply in libraries)
    return 2 * size**3 / seconds / 1e9


def memory_gigabytes_per_second() -> float:
    """The best rate of reading far more than the processor's caches hold."""
    matrix, vector = torch.ones(2**17, 1024), torch.ones(1024)
    return matrix.nbytes / min(_least_seconds(read) for read in (matrix.sum, partial(matrix.mv, vector))) / 1e9


def _least_seconds(work: Callable[[], object]) -> float:
    return min(timeit.repeat(work, number=1, repeat=8))
