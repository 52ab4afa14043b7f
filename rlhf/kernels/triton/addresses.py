"""Where the cache and the plan are. Kernels look that up on the device, so both can move under a captured graph."""

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from rlhf.kernels.cache import PAGE, Cache, Plan, Span
from rlhf.kernels.transfer import to_device

PAGE_TOKENS = tl.constexpr(PAGE)
SPAN_FIELDS = tl.constexpr(len(Span._fields))
# The columns of a layer's addresses. A list of spans is its address and then its length.
KEYS, VALUES, SLOTS, TABLE, TABLE_STARTS, EARLY_SPANS, _, LAST_SPANS, _ = map(tl.constexpr, range(9))
COLUMNS = 10  # Even, which keeps every layer's row aligned.


class Addresses:
    def __init__(self, cache: Cache) -> None:
        self._cache = cache
        self._table = torch.zeros(len(cache.shapes), COLUMNS, dtype=torch.long, device=cache.device)
        self.by_layer: dict[int, Tensor] = dict(zip(cache.shapes, self._table, strict=True))

    def load(self, plan: Plan) -> None:
        table_starts = plan.owners * plan.table.shape[1]
        parts = (plan.table, table_starts, plan.early, plan.last)
        arrays = [np.array(part, dtype=np.int32).ravel() for part in parts]
        # One upload for all four. It is kept, for the kernels to read.
        self._plan = to_device(np.concatenate(arrays), self._cache.device)
        uploaded = self._plan.split([len(array) for array in arrays])
        table, starts, early, last = (part.data_ptr() for part in uploaded)

        slots = self._cache.pages * PAGE
        for_all_layers = [slots, table, starts, early, len(plan.early), last, len(plan.last), 0]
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
def cached_head(addresses, COLUMN: tl.constexpr, head, DIM: tl.constexpr, DTYPE: tl.constexpr):
    """One head's keys or values, as [slots, DIM]."""
    start = tl.load(addresses + COLUMN).to(tl.pointer_type(DTYPE))
    return tl.multiple_of(start + head * tl.load(addresses + SLOTS) * DIM, 16)
