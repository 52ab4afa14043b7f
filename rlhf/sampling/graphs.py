"""CUDA graphs: a small model's decoding step is bound by kernel launches, and a graph is one launch."""

import warnings
from collections.abc import Callable

import torch


class CudaGraphs:
    """Valid for one decoder's buffers."""

    def __init__(self) -> None:
        self._graphs: dict[tuple[int, ...], torch.cuda.CUDAGraph] = {}
        self._pool = torch.cuda.graph_pool_handle()

    def __call__(self, shapes: tuple[int, ...], step: Callable[[], None]) -> None:
        if shapes in self._graphs:
            return self._graphs[shapes].replay()
        # The real step, which also allocates and warms up. A model that waits for the device fails here, cleanly,
        # and not halfway through a capture, which would leave the stream unusable.
        mode = torch.cuda.get_sync_debug_mode()
        with warnings.catch_warnings(action="ignore"):
            torch.cuda.set_sync_debug_mode("error")
        try:
            step()
        finally:
            torch.cuda.set_sync_debug_mode(mode)
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, pool=self._pool, capture_error_mode="thread_local"):
            step()
        self._graphs[shapes] = graph
