"""CUDA graphs: the same operations on the same addresses, with none of the Python between them.

Like a real one, a graph does not keep its inputs alive, and capturing it changes nothing in them.
"""

from contextlib import contextmanager
from typing import NamedTuple

import torch
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves, tree_map_only

from tests.support.simulated_gpu.counts import counts
from tests.support.simulated_gpu.native import state
from tests.support.simulated_gpu.views import storage_at


class Pool:
    """The memory that graphs work in. It holds as much as the largest of them needs, for as long as one lives."""

    def __init__(self):
        self.size, self.memory = 0, None

    @contextmanager
    def lent(self):
        self.memory = None
        start, peak = state.used, state.peak
        state.peak = start
        try:
            yield
        finally:
            self.size = max(self.size, state.peak - start)
            state.peak = max(state.peak, peak)
            self.memory = torch.empty(self.size, dtype=torch.uint8, device="cuda")


class Region:
    """A storage that a graph touches."""

    def __init__(self, storage, is_input):
        self.owner, self.is_input = StorageWeakRef(storage), is_input
        self.address, self.size, self.device = storage.data_ptr(), storage.nbytes(), storage.device
        self.before_capture = self._bytes().clone() if is_input else None
        self.stand_in = None

    def end_capture(self):
        if self.is_input and not self.is_freed():
            self._bytes().copy_(self.before_capture)
        if not self.is_input and self.is_freed():  # A temporary, whose memory the pool stands for.
            self.stand_in = torch.empty(self.size, dtype=torch.uint8)
            self.address = self.stand_in.data_ptr()
        self.before_capture = None

    def is_freed(self):
        return self.stand_in is None and self.owner.expired()

    def _bytes(self):
        return torch.empty(0, dtype=torch.uint8).set_(storage_at(self.address, self.size, "cpu"))


class Pointer:
    """Where a tensor was."""

    def __init__(self, region, tensor):
        self.region, self.dtype = region, tensor.dtype
        self.layout = (tensor.storage_offset(), tensor.shape, tensor.stride())

    def tensor(self):
        region = self.region
        storage = storage_at(region.address, region.size, region.device)
        return torch.empty(0, dtype=self.dtype, device=region.device).set_(storage, *self.layout)


class Launch(NamedTuple):
    kernel: object
    args: tuple
    kwargs: dict
    results: list
    """Where each of the kernel's results goes, or None for one that is among its arguments."""


class Recorder(TorchDispatchMode):
    active = None

    def __init__(self):
        super().__init__()
        self.regions, self.launches = {}, []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if operator.namespace == "rlhf":  # Ours are Python, of which a graph holds only what it launches.
            with self:
                return operator.redispatch(torch._C.DispatchKeySet(torch._C.DispatchKey.CUDA), *args, **kwargs)
        arguments = self._pointers((args, kwargs))
        result = operator(*args, **kwargs)
        results = [self._pointer(one, is_input=False) if self._is_new(one) else None for one in tree_leaves(result)]
        if operator._schema.is_mutable or any(results):  # Anything else only made a view.
            self.launches.append(Launch(operator, *arguments, results))
        return result

    def add(self, kernel, args, kwargs):
        """For a kernel that torch does not see."""
        self.launches.append(Launch(kernel, *self._pointers((args, kwargs)), results=[]))

    def _is_new(self, value):
        return isinstance(value, torch.Tensor) and value.is_cuda and value.untyped_storage()._cdata not in self.regions

    def _pointers(self, arguments):
        # A number from the host is passed by value.
        return tree_map_only(torch.Tensor, lambda one: self._pointer(one) if one.is_cuda else one.clone(), arguments)

    def _pointer(self, tensor, is_input=True):
        storage = tensor.untyped_storage()
        if storage._cdata not in self.regions:  # A region's weak reference keeps this number from being used again.
            self.regions[storage._cdata] = Region(storage, is_input)
        return Pointer(self.regions[storage._cdata], tensor)


class CUDAGraph:
    def __init__(self):
        self.pool = self.stream = None
        self.regions, self.launches = [], []

    def replay(self):
        counts["replays"] += 1
        if any(region.is_freed() for region in self.regions):
            raise RuntimeError("CUDA error: an illegal memory access: a graph reads a tensor that was freed")
        # The launches make their results anew, which on a GPU takes no memory but the pool's.
        capacity, peak = state.capacity, state.peak
        state.capacity += self.pool.size
        with torch.inference_mode(), torch.autocast("cuda", enabled=False):
            for kernel, args, kwargs, results in self.launches:
                for target, value in zip(results, tree_leaves(kernel(*args, **kwargs)), strict=False):
                    if target is not None:
                        target.copy_(value)
        state.capacity, state.peak = capacity, peak


@contextmanager
def capture(graph, pool=None, stream=None, capture_error_mode="global"):
    """Stands in for `torch.cuda.graph`."""
    counts["captures"] += 1
    graph.pool, graph.stream = pool or Pool(), stream
    recorder = Recorder.active = Recorder()
    state.is_capturing = True
    try:
        with graph.pool.lent(), recorder:
            yield
    finally:
        state.is_capturing, Recorder.active = False, None
        with _disable_current_modes():
            for region in recorder.regions.values():
                region.end_capture()
    graph.regions = list(recorder.regions.values())
    graph.launches = tree_map_only(Pointer, Pointer.tensor, recorder.launches)
