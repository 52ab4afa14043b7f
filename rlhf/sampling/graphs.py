"""CUDA graphs: a decoding step is hundreds of short kernels, and a graph is one launch."""

import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch

Step = Callable[[], None]
Capture = Callable[[Step], Step]
"""Records a step, and returns what repeats it. The step may be run on the way."""

BATCH_SIZES = (8, 16, 24, 32, 48, *range(64, 256, 32), *range(256, 1025, 64))
"""A graph has one of these numbers of rows, and filler makes up the difference."""


def batch_size_for(rows: int) -> int:
    return next(size for size in BATCH_SIZES if size >= rows)


class CudaGraphs:
    """All of its graphs work in the same memory, since only one runs at a time."""

    def __init__(self) -> None:
        self._pool = torch.cuda.graph_pool_handle()
        self._stream = torch.cuda.Stream()

    def __call__(self, step: Step) -> Step:
        # This warms up. A model that waits for the device fails here, cleanly, and not halfway through a capture.
        with waiting_is_an_error():
            step()
        graph = torch.cuda.CUDAGraph()
        # `torch.cuda.graph` would also empty the allocator's cache every time, which takes longer than the capture.
        with torch.cuda.stream(self._stream):
            graph.capture_begin(self._pool, capture_error_mode="thread_local")
            try:
                step()
            finally:
                graph.capture_end()
        return graph.replay


@contextmanager
def waiting_is_an_error() -> Iterator[None]:
    mode = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings(action="ignore"):
        torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode(mode)
