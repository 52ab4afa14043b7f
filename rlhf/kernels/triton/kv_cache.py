"""Finds the cache and the plan, and writes keys and values to their blocks in the launch that rotates them.

Kernels look the addresses up on the device, so the cache and the plan can move under a captured graph.
"""

from itertools import chain

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from rlhf.kernels.paged_attention import BLOCK_SIZE, AttentionPlan, KVCache, KVSpan
from rlhf.kernels.transfer import to_device
from rlhf.kernels.types import AttentionCall, AttentionShape, Rotary

TOKENS_PER_BLOCK = tl.constexpr(BLOCK_SIZE)
SPAN_FIELDS = tl.constexpr(len(KVSpan._fields))
# The columns of a layer's addresses. The spans are one list, with the early ones first.
KEYS, VALUES, SLOTS, TABLE, TABLE_STARTS, SPANS, EARLY_COUNT, SPAN_COUNT = map(tl.constexpr, range(8))
COLUMNS = 8  # Even, which keeps every layer's row aligned.


class Addresses:
    def __init__(self, cache: KVCache) -> None:
        self._cache = cache
        self._table = torch.zeros(len(cache.shapes), COLUMNS, dtype=torch.long, device=cache.device)
        self.by_layer: dict[int, Tensor] = dict(zip(cache.shapes, self._table, strict=True))

    def load(self, plan: AttentionPlan) -> None:
        table_starts = plan.owners * plan.table.shape[1]
        spans = plan.early + plan.last
        span_fields = np.fromiter(chain.from_iterable(spans), np.int32)
        arrays = [plan.table.ravel(), table_starts, span_fields]
        # One upload for all three. It is kept, for the kernels to read.
        self._plan = to_device(np.concatenate(arrays, dtype=np.int32), self._cache.device)
        uploaded = self._plan.split([len(array) for array in arrays])

        slots = self._cache.blocks * BLOCK_SIZE
        for_all_layers = [slots, *(part.data_ptr() for part in uploaded), len(plan.early), len(spans)]
        keys, values = self._cache.keys, self._cache.values
        rows = [[keys[layer].data_ptr(), values[layer].data_ptr(), *for_all_layers] for layer in self.by_layer]
        self._table.copy_(to_device(rows, self._cache.device))


@triton.jit
def integers_at(addresses, COLUMN: tl.constexpr):
    return tl.load(addresses + COLUMN).to(tl.pointer_type(tl.int32))


@triton.jit
def blocks_of(addresses, row):
    """The block table of this row's sequence."""
    return integers_at(addresses, TABLE) + tl.load(integers_at(addresses, TABLE_STARTS) + row)


@triton.jit
def span_at(addresses, index):
    """The fields of a `KVSpan`."""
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


def rotate_and_store(
    call: AttentionCall, rotary: Rotary, positions: Tensor, addresses: Tensor, dtype: torch.dtype
) -> Tensor:
    """Returns the queries, as [rows, heads, dim] in the cache's `dtype`."""
    shape, rows = AttentionShape.of(call), len(positions)
    query, key, value = map(_with_dense_heads, (call.query, call.key, call.value))
    cos, sin = (angles.contiguous() for angles in rotary.angles) if rotary.angles else (None, None)
    query_weight, key_weight = (norm.weight for norm in rotary.norms) if rotary.norms else (None, None)
    output = query.new_empty(rows, shape.heads, shape.key_dim, dtype=dtype)
    group_block = triton.next_power_of_2(shape.queries_per_key)
    key_block = triton.next_power_of_2(shape.key_dim)
    _rotate_and_store[(rows, shape.kv_heads)](
        query,
        key,
        value,
        *query.stride()[:2],
        *key.stride()[:2],
        *value.stride()[:2],
        cos,
        sin,
        query_weight,
        key_weight,
        rotary.norms[0].eps if rotary.norms else 0.0,
        positions,
        addresses,
        output,
        GROUP=shape.queries_per_key,
        KEY_DIM=shape.key_dim,
        VALUE_DIM=shape.value_dim,
        ROTATED=0 if cos is None else cos.shape[-1],
        GROUP_BLOCK=group_block,
        KEY_BLOCK=key_block,
        VALUE_BLOCK=triton.next_power_of_2(shape.value_dim),
        num_warps=min(max(group_block * key_block // 256, 1), 8),
    )
    return output


def _with_dense_heads(heads: Tensor) -> Tensor:
    """The kernel takes any strides between heads and between rows, but not within a head."""
    return heads if heads.stride(2) == 1 else heads.contiguous()


@triton.jit
def _rotate_and_store(
    query,
    key,
    value,
    query_head_stride,
    query_row_stride,
    key_head_stride,
    key_row_stride,
    value_head_stride,
    value_row_stride,
    cos,
    sin,
    query_weight,
    key_weight,
    eps,
    positions,
    addresses,
    output,
    GROUP: tl.constexpr,
    KEY_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    ROTATED: tl.constexpr,
    GROUP_BLOCK: tl.constexpr,
    KEY_BLOCK: tl.constexpr,
    VALUE_BLOCK: tl.constexpr,
):
    DTYPE: tl.constexpr = output.dtype.element_ty
    row, kv_head = tl.program_id(0).to(tl.int64), tl.program_id(1).to(tl.int64)
    position = tl.load(positions + row)
    block = tl.load(blocks_of(addresses, row) + position // TOKENS_PER_BLOCK)
    slot = block.to(tl.int64) * TOKENS_PER_BLOCK + position % TOKENS_PER_BLOCK

    dims, members = tl.arange(0, KEY_BLOCK)[None, :], tl.arange(0, GROUP_BLOCK)[:, None]
    heads = kv_head * GROUP + members
    real = (members < GROUP) & (dims < KEY_DIM)
    query += row * query_row_stride + heads * query_head_stride
    queries = _normalised_and_rotated(query, dims, real, row, cos, sin, query_weight, eps, KEY_DIM, ROTATED)
    key += row * key_row_stride + kv_head * key_head_stride
    keys = _normalised_and_rotated(key, dims, dims < KEY_DIM, row, cos, sin, key_weight, eps, KEY_DIM, ROTATED)
    value_dims = tl.arange(0, VALUE_BLOCK)
    values = tl.load(value + row * value_row_stride + kv_head * value_head_stride + value_dims, value_dims < VALUE_DIM)

    tl.store(output + (row * tl.num_programs(1) * GROUP + heads) * KEY_DIM + dims, queries, real)
    cached_keys = cached_head(addresses, KEYS, kv_head, KEY_DIM, DTYPE)
    tl.store(cached_keys + slot * KEY_DIM + dims, keys, dims < KEY_DIM)
    cached_values = cached_head(addresses, VALUES, kv_head, VALUE_DIM, DTYPE)
    tl.store(cached_values + slot * VALUE_DIM + value_dims, values, value_dims < VALUE_DIM)


@triton.jit
def _normalised_and_rotated(heads, dims, real, row, cos, sin, weight, eps, DIM: tl.constexpr, ROTATED: tl.constexpr):
    """[heads, dims] in float32, normalised and rotated as far as that is asked."""
    values = tl.load(heads + dims, real, other=0).to(tl.float32)
    if weight is not None:
        inverse_rms = tl.rsqrt(tl.sum(values * values, 1, keep_dims=True) / DIM + eps)
        values *= inverse_rms * tl.load(weight + dims, dims < DIM, other=0)
    if ROTATED:
        # A value turns with its partner in the other half.
        turns, in_first_half = dims < ROTATED, dims < ROTATED // 2
        partner_dims = tl.where(in_first_half, dims + ROTATED // 2, dims - ROTATED // 2)
        partners = tl.load(heads + partner_dims, real & turns, other=0).to(tl.float32)
        if weight is not None:
            partners *= inverse_rms * tl.load(weight + partner_dims, turns, other=0)
        values *= tl.load(cos + row * ROTATED + dims, turns, other=1)
        values += tl.where(in_first_half, -partners, partners) * tl.load(sin + row * ROTATED + dims, turns, other=0)
    return values
