"""Where the cache and the plan are. Kernels look that up on the device, so both can move under a captured graph."""

from itertools import chain

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from rlhf.kernels.cache import PAGE, Cache, Plan, Span
from rlhf.kernels.transfer import to_device

PAGE_TOKENS = tl.constexpr(PAGE)
SPAN_FIELDS = tl.constexpr(len(Span._fields))
# The columns of a layer's addresses. The spans are one list, with the early ones first.
KEYS, VALUES, SLOTS, TABLE, TABLE_STARTS, SPANS, EARLY_COUNT, SPAN_COUNT = map(tl.constexpr, range(8))
COLUMNS = 8  # Even, which keeps every layer's row aligned.


class Addresses:
    def __init__(self, cache: Cache) -> None:
        self._cache = cache
        self._table = torch.zeros(len(cache.shapes), COLUMNS, dtype=torch.long, device=cache.device)
        self.by_layer: dict[int, Tensor] = dict(zip(cache.shapes, self._table, strict=True))

    def load(self, plan: Plan) -> None:
        table_starts = plan.owners * plan.table.shape[1]
        spans = plan.early + plan.last
        span_fields = np.fromiter(chain.from_iterable(spans), np.int32)
        arrays = [plan.table.ravel(), table_starts, span_fields]
        # One upload for all three. It is kept, for the kernels to read.
        self._plan = to_device(np.concatenate(arrays, dtype=np.int32), self._cache.device)
        uploaded = self._plan.split([len(array) for array in arrays])

        slots = self._cache.pages * PAGE
        for_all_layers = [slots, *(part.data_ptr() for part in uploaded), len(plan.early), len(spans)]
        keys, values = self._cache.keys, self._cache.values
        rows = [[keys[layer].data_ptr(), values[layer].data_ptr(), *for_all_layers] for layer in self.by_layer]
        self._table.copy_(to_device(rows, self._cache.device))


@triton.jit
def integers_at(addresses, COLUMN: tl.constexpr):
    return tl.load(addresses + COLUMN).to(tl.pointer_type(tl.int32))


@triton.jit
def pages_of(addresses, row):
    """The page table of this row's sequence."""
    return integers_at(addresses, TABLE) + tl.load(integers_at(addresses, TABLE_STARTS) + row)


@triton.jit
def span_at(addresses, index):
    """The fields of a `Span`."""
    span = integers_at(addresses, SPANS) + index * SPAN_FIELDS
    return tl.load(span), tl.load(span + 1), tl.load(span + 2), tl.load(span + 3), tl.load(span + 4)


@triton.jit
def tensor_at(address, DTYPE: tl.constexpr):
    """The start of a whole tensor. Unless the compiler is told that it is aligned, it loads one value at a time.

    The hint belongs here. On a sum it would be lost wherever the compiler finds that a term is 0, as with one head.
    """
    return tl.multiple_of(tl.load(address).to(tl.pointer_type(DTYPE)), 16)


@triton.jit
def cached_head(addresses, COLUMN: tl.constexpr, head, DIM: tl.constexpr, DTYPE: tl.constexpr):
    """One head's keys or values, as [slots, DIM]."""
    return tensor_at(addresses + COLUMN, DTYPE) + head * tl.load(addresses + SLOTS) * DIM
