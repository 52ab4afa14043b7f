"""CUDA graphs: a decoding step is hundreds of short kernels, and a graph is one launch."""

import gc
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from weakref import WeakSet

import torch

Step = Callable[[], None]
Capture = Callable[[Step], Step]
"""Records a step, and returns what repeats it. The step may be run on the way."""

BATCH_SIZES = (8, 16, 24, 32, 48, *range(64, 256, 32), *range(256, 1025, 64))
"""A graph has one of these numbers of rows, and filler makes up the difference."""
POOLED_STREAMS = 32
"""torch hands out this many streams, and then the same ones again."""


def batch_size_for(rows: int) -> int:
    return next(size for size in BATCH_SIZES if size >= rows)


class CudaGraphs:
    """One engine's graphs. They all work in the same memory, since only one runs at a time.

    Graphs that were captured on one stream share a cuBLAS workspace, and some versions of torch free it as soon as any
    of them is destroyed. So these have a stream to themselves, and are destroyed together.
    """

    def __init__(self) -> None:
        self._pool = torch.cuda.graph_pool_handle()
        self._graphs: list[torch.cuda.CUDAGraph] = []
        self.stream = _unused_stream()
        _alive.add(self)

    def __call__(self, step: Step) -> Step:
        # This warms up. A model that waits for the device fails here, cleanly, and not halfway through a capture.
        with waiting_is_an_error():
            step()
        graph = torch.cuda.CUDAGraph()
        self._graphs.append(graph)  # Even if its capture fails.
        # torch empties the allocator's cache first, since no cached memory can be reclaimed during a capture.
        capturing = torch.cuda.graph(graph, self._pool, self.stream, capture_error_mode="thread_local")
        # If a capture fails, torch stays on the capture's stream. The outer context comes back to ours.
        with torch.cuda.stream(torch.cuda.current_stream()), capturing:
            step()
        return graph.replay


_alive: WeakSet[CudaGraphs] = WeakSet()


def _unused_stream() -> torch.cuda.Stream:
    gc.collect()  # An engine that is no longer used lingers in a cycle, and would keep its stream.
    taken = [graphs.stream for graphs in _alive]
    for _ in range(POOLED_STREAMS):
        if (stream := torch.cuda.Stream()) not in taken:
            return stream
    raise RuntimeError(f"{POOLED_STREAMS} engines with CUDA graphs are open. Set rollout.cuda_graphs=false for more.")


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
