"""The machine: what it is, and what its GPU can do at best."""

import os
import time
from collections.abc import Callable
from importlib import metadata

import torch

from scripts.gpu_check.harness.context import CheckContext

REPEATS = 10


def describe(check: CheckContext) -> None:
    if not torch.cuda.is_available():
        check.fail(f"torch {torch.__version__} finds no CUDA GPU. --tiny tries the checks on a simulated one.")
        return
    card = torch.cuda.get_device_properties(0)
    gb, cores = card.total_memory / 1e9, len(os.sched_getaffinity(0))
    versions = ", ".join(f"{name} {metadata.version(name)}" for name in ("torch", "triton", "transformers"))
    caveat = ", with tiny shapes, whose timings say nothing about a GPU" if check.tiny else ""
    check.note(f"{card.name} ({gb:.0f} GB), {versions}{caveat}", gb=gb, cores=cores)


def limits(check: CheckContext) -> None:
    bandwidth, rate = ceilings(check)
    check.note(f"A copy moves {bandwidth / 1e12:.2f} TB/s, and a bf16 product runs at {rate / 1e12:.0f} TFLOP/s")


def ceilings(check: CheckContext) -> tuple[float, float]:
    """Bytes a second, read and written, in a large copy; and FLOP a second in a large product."""
    side = 64 if check.tiny else 8192
    matrix = torch.randn(side, side, device="cuda", dtype=torch.bfloat16)
    source, target = matrix.repeat(8, 1), matrix.repeat(8, 1)
    return 2 * source.nbytes / _seconds(lambda: target.copy_(source)), 2 * side**3 / _seconds(lambda: matrix @ matrix)


def _seconds(work: Callable[[], object]) -> float:
    """The best of three rounds, of which the first warms up."""
    rounds = []
    for _ in range(3):
        torch.cuda.synchronize()
        start = time.perf_counter()
        for _ in range(REPEATS):
            work()
        torch.cuda.synchronize()
        rounds.append((time.perf_counter() - start) / REPEATS)
    return min(rounds)
