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

    def __call__(self, step: Step) -> Step:
        # This warms up. A model that waits for the device fails here, cleanly, and not halfway through a capture.
        with waiting_is_an_error():
            step()
        graph = torch.cuda.CUDAGraph()
        # torch empties the allocator's cache first, since no cached memory can be reclaimed during a capture.
        capturing = torch.cuda.graph(graph, self._pool, capture_error_mode="thread_local")
        # If a capture fails, torch stays on the capture's stream. The outer context comes back to ours.
        with torch.cuda.stream(torch.cuda.current_stream()), capturing:
            step()
        return graph.replay


@contextmanager
def waiting_is_an_error() -> Iterator[None]:
    """Any operation that makes the host wait for the GPU raises."""
    mode = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings(action="ignore"):  # torch warns that the mode is a prototype.
        torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode(mode)
