"""The process's memory: measuring its peak, keeping freed pages for reuse, and giving them back."""

import ctypes
import gc
import platform
import resource
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import torch

_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4
_DEFAULT_MMAP_MAX = 65536
_SMALL_BLOCK_SIZES = range(24, 1025, 16)  # glibc's size classes, up to a kilobyte.
_SPARE_BLOCKS_PER_SIZE = 500
_SMALLEST_BLOCK = 32


def _glibc() -> ctypes.CDLL | None:
    """None once a GPU is in use too, where it would only hold on to the memory that the models were loaded through."""
    return ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" and not torch.cuda.is_initialized() else None


@contextmanager
def reused_memory() -> Iterator[None]:
    """glibc returns every large tensor to the system, and faulting fresh pages in costs a fifth of a CPU step."""
    if libc := _glibc():
        libc.mallopt(_M_MMAP_MAX, 0)
        libc.mallopt(_M_TRIM_THRESHOLD, 2**31 - 1)
    try:
        yield
    finally:
        gc.collect()
        if torch.cuda.is_initialized():
            torch.cuda.empty_cache()
        if libc:
            libc.mallopt(_M_MMAP_MAX, _DEFAULT_MMAP_MAX)
            libc.mallopt(_M_TRIM_THRESHOLD, 128 * 1024)
            libc.malloc_trim(0)


@contextmanager
def spare_small_blocks() -> Iterator[None]:
    """Stocks glibc with 16 MB of free small blocks, so that freed tensors can be used again.

    glibc aligns a tensor by taking a larger block and freeing its ends. If an autograd node then moves into an end,
    the tensor leaves a hole too small for the next one of its size. Given blocks that fit better, nodes go there.
    """
    if not (libc := _glibc()):
        yield
        return
    libc.malloc.restype = libc.realloc.restype = ctypes.c_void_p
    blocks = [libc.malloc(_SMALLEST_BLOCK + size) for size in _SMALL_BLOCK_SIZES for _ in range(_SPARE_BLOCKS_PER_SIZE)]
    # Shrinking a block frees its tail, and the stub that stays keeps the tails from merging.
    stubs = [libc.realloc(ctypes.c_void_p(block), 1) for block in blocks]
    try:
        yield
    finally:
        for stub in stubs:
            libc.free(ctypes.c_void_p(stub))


def return_kept_memory() -> None:
    if libc := _glibc():
        libc.malloc_trim(0)


def release_cached_memory(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.empty_cache()
    elif device.type == "mps":
        torch.mps.empty_cache()


def reset_peak_memory(device: torch.device) -> None:
    """So that each of several runs in one process reports its own peak, where the system allows it."""
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
    with suppress(OSError):
        Path("/proc/self/clear_refs").write_text("5")


def peak_memory_gb(device: torch.device) -> float:
    """Allocated memory on a GPU, resident memory elsewhere."""
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device) / 1e9
    if device.type == "mps":  # torch keeps no peak there. What the driver holds includes the allocator's cache.
        return torch.mps.driver_allocated_memory() / 1e9
    with suppress(OSError, IndexError):
        return int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]) * 1024 / 1e9
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e9
