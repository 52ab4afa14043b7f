"""Answers for `torch.cuda`, which would ask the driver."""

from contextlib import nullcontext
from types import SimpleNamespace

import torch

from tests.support.simulated_gpu import graphs
from tests.support.simulated_gpu.native import library, state

MULTIPROCESSORS = 2
"""Kernels cut their work up for this many, and the interpreter takes the pieces one at a time."""


_withheld = SimpleNamespace(size=0)
"""The card's memory beyond this process's fraction. It looks free, and cannot be allocated."""


def _total_memory():
    return state.capacity + _withheld.size


def _do_nothing(*_, **__):
    pass


class Event:
    __init__ = record = wait = synchronize = _do_nothing

    def query(self):
        return True


class Stream:
    cuda_stream = 0
    wait_event = wait_stream = synchronize = __enter__ = __exit__ = _do_nothing

    def __init__(self, *_, **__):
        self.device = torch.device("cuda", library.get_device())

    def record_event(self, event=None):
        return event or Event()


def install(card):
    for answers in (_devices(), _properties(card), _memory(), _streams(), _random_numbers()):
        vars(torch.cuda).update(answers)
    _serve_storages()


def _devices():
    def exchange(index):
        before = library.get_device()
        if index is not None and index >= 0:
            library.set_device(index)
        return before

    return {
        "is_available": lambda: True,
        "is_initialized": lambda: True,
        "init": _do_nothing,
        "_lazy_init": _do_nothing,
        "device_count": lambda: state.devices,
        "current_device": lambda: library.get_device(),
        "set_device": lambda device: exchange(device if isinstance(device, int) else torch.device(device).index),
        "_exchange_device": exchange,
        "_maybe_exchange_device": lambda index: exchange(index),  # Dynamo wants each name to be its own function.
    }


def _properties(card):
    major, minor = card.capability
    fixed = {
        "name": card.name,
        "gcnArchName": card.name,
        "major": major,
        "minor": minor,
        "multi_processor_count": MULTIPROCESSORS,
        "shared_memory_per_block_optin": card.shared_memory_kb * 1024,
        "shared_memory_per_multiprocessor": card.shared_memory_kb * 1024,
        # Only Inductor's heuristics read the rest.
        "shared_memory_per_block": 48 * 1024,
        "regs_per_multiprocessor": 2**16,
        "max_threads_per_multi_processor": 2048,
        "max_threads_per_block": 1024,
        "warp_size": 32,
        "L2_cache_size": 2**25,
        "memory_clock_rate": 2_000_000,
        "memory_bus_width": 4096,
    }
    return {
        "get_device_properties": lambda device=None: SimpleNamespace(total_memory=_total_memory(), **fixed),
        "get_device_name": lambda device=None: card.name,
        "get_device_capability": lambda device=None: card.capability,
        "is_bf16_supported": lambda including_emulation=True: card.is_ampere_or_later or including_emulation,
    }


def _memory():
    def reset_peak(device=None):
        state.peak = state.used

    def set_fraction(fraction, device=None):
        total = _total_memory()
        state.capacity = int(fraction * total)
        _withheld.size = total - state.capacity

    return {
        "set_per_process_memory_fraction": set_fraction,
        "mem_get_info": lambda device=None: (_total_memory() - state.used, _total_memory()),
        "memory_allocated": lambda device=None: state.used,
        "memory_reserved": lambda device=None: state.used,
        "max_memory_allocated": lambda device=None: state.peak,
        "max_memory_reserved": lambda device=None: state.peak,
        "reset_peak_memory_stats": reset_peak,
        "empty_cache": lambda: None,
    }


def _streams():
    def set_sync_debug_mode(mode):
        state.waiting_is_an_error = mode in (2, "error")

    return {
        "Event": Event,
        "Stream": Stream,
        "current_stream": lambda device=None: Stream(),
        "stream": lambda stream: nullcontext(),
        "synchronize": lambda device=None: None,
        "get_sync_debug_mode": lambda: 2 * state.waiting_is_an_error,
        "set_sync_debug_mode": set_sync_debug_mode,
        "CUDAGraph": graphs.CUDAGraph,
        "graph": graphs.capture,
        "graph_pool_handle": graphs.Pool,
        "is_current_stream_capturing": lambda: bool(state.is_capturing),
    }


def _random_numbers():
    """The CPU's kernels draw from the CPU's generator."""
    return {
        "get_rng_state": lambda device=None: torch.get_rng_state(),
        "set_rng_state": lambda new_state, device=None: torch.set_rng_state(new_state),
        "manual_seed": lambda seed: torch.default_generator.manual_seed(seed),
        "manual_seed_all": lambda seed: None,
    }


def _serve_storages():
    """These two allocate without an operator."""
    host_resize, host_clone = torch.UntypedStorage.resize_, torch.UntypedStorage.clone

    def resize(storage, size):
        if not storage.is_cuda:
            return host_resize(storage, size)
        library.resize_storage(storage._cdata, size)
        return storage

    def clone(storage):
        if not storage.is_cuda:
            return host_clone(storage)
        return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage).clone().untyped_storage()

    torch.UntypedStorage.resize_, torch.UntypedStorage.clone = resize, clone
