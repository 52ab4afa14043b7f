"""A decoding step's attention on a CPU, which reads each block of the cache where it lies.

A task is one row and one key head. Its result does not depend on the other rows, or on the number of threads.
Rows that share blocks are neighbours, so the next one finds those in the processor's cache.
"""

import math
from functools import partial

import numpy as np
from torch import Tensor

from rlhf.kernels.numba.layers import normalize
from rlhf.kernels.numba.threads import parallel, team
from rlhf.kernels.numba.vectors import (
    LANES,
    as_array,
    exp,
    fma,
    helper,
    kernel,
    largest,
    load,
    maximum,
    pair_sums,
    prefetch,
    splat,
    store,
    total,
)
from rlhf.kernels.paged_attention import BLOCK_SIZE, HIDDEN, AttentionPlan, PagedAttention
from rlhf.kernels.types import Attend, AttentionCall, Rotary

assert BLOCK_SIZE == LANES, "A block's scores are one vector."

NO_ANGLES = np.empty((0, 0), np.float32)
NO_NORM = (np.empty(0, np.float32), 0.0)
LINE_BYTES = 64


class NumbaPagedAttention(PagedAttention):
    """A prefill is large products, and stays with torch. Every head's size must be a multiple of `LANES`."""

    def load(self, plan: AttentionPlan) -> None:
        self._decoding_table = None if plan.is_prefill else plan.table
        if plan.is_prefill:
            super().load(plan)

    def at(self, positions: Tensor) -> Attend:
        if self._decoding_table is None:
            return super().at(positions)
        return partial(self._decode, positions.numpy())

    def _decode(self, positions: np.ndarray, call: AttentionCall, rotary: Rotary | None = None) -> Tensor:
        angles, norms = rotary or Rotary()
        keys, values = self.cache.keys[call.layer], self.cache.values[call.layer]
        output = values.new_empty(len(positions), len(call.query), values.shape[-1])
        _attend(
            team(),
            _heads(call.query),
            _heads(call.key),
            _heads(call.value),
            tuple(angle.float().contiguous().numpy() for angle in angles) if angles else (NO_ANGLES, NO_ANGLES),
            tuple((norm.weight.numpy(), norm.eps) for norm in norms) if norms else (NO_NORM, NO_NORM),
            as_array(keys),
            as_array(values),
            self._decoding_table,
            positions,
            (float(call.scale), call.window or 0, float(call.softcap or 0)),
            as_array(output),
        )
        return output


def _heads(tensor: Tensor) -> tuple[np.ndarray, int, int]:
    """[heads, rows, dim] as its memory and two strides. Numba would compile anew for each layout of an array."""
    if tensor.stride(2) != 1:
        tensor = tensor.contiguous()
    head_stride, row_stride, _ = tensor.stride()
    return as_array(tensor[0, 0]), head_stride, row_stride


@helper
def _prepare(heads, head, row, norm, angles, target, start):
    """Copies one head's query or key to float32, with its norm and rotation."""
    source, head_stride, row_stride = heads
    for at in range(0, len(source), LANES):
        store(target, start + at, load(source, head * head_stride + row * row_stride + at))
    weight, eps = norm
    if len(weight):
        normalize(target, start, weight, eps, target, start)
    cos, sin = angles
    half = cos.shape[1] // 2
    for at in range(half):
        first, second = target[start + at], target[start + half + at]
        target[start + at] = first * cos[row, at] - second * sin[row, at]
        target[start + half + at] = second * cos[row, half + at] + first * sin[row, half + at]


@helper
def _four_scores(queries, query, keys, key, dim):
    """Four keys' products with the query, each still spread over four lanes."""
    first = second = third = fourth = splat(0)
    for at in range(0, dim, LANES):
        part = load(queries, query + at)
        first = fma(part, load(keys, key + at), first)
        second = fma(part, load(keys, key + dim + at), second)
        third = fma(part, load(keys, key + 2 * dim + at), third)
        fourth = fma(part, load(keys, key + 3 * dim + at), fourth)
    return pair_sums(pair_sums(first, second), pair_sums(third, fourth))


@helper
def _block_scores(queries, query, keys, key, dim):
    first = _four_scores(queries, query, keys, key, dim)
    second = _four_scores(queries, query, keys, key + 4 * dim, dim)
    third = _four_scores(queries, query, keys, key + 8 * dim, dim)
    fourth = _four_scores(queries, query, keys, key + 12 * dim, dim)
    return pair_sums(pair_sums(first, second), pair_sums(third, fourth))


@helper
def _add_block(weights, weight, values, value, dim, sums, start):
    """Adds a block's values, weighted, to one query's sums. Four chains of additions keep the processor busy."""
    for at in range(0, dim, LANES):
        first = second = third = fourth = splat(0)
        for token in range(0, BLOCK_SIZE, 4):
            own = value + token * dim + at
            first = fma(splat(weights[weight + token]), load(values, own), first)
            second = fma(splat(weights[weight + token + 1]), load(values, own + dim), second)
            third = fma(splat(weights[weight + token + 2]), load(values, own + 2 * dim), third)
            fourth = fma(splat(weights[weight + token + 3]), load(values, own + 3 * dim), fourth)
        store(sums, start + at, load(sums, start + at) + ((first + second) + (third + fourth)))


@helper
def _block_start(cached, head, block):
    _, slots, dim = cached.shape
    return (head * slots + block * BLOCK_SIZE) * dim


@helper
def _prefetch_share(cached, head, block, share, shares):
    """The processor's own prefetcher stops at the end of a block. Asking for all of one at once would stall it."""
    start, size = _block_start(cached, head, block), BLOCK_SIZE * cached.shape[2]
    for at in range(size * share // shares, size * (share + 1) // shares, LINE_BYTES // cached.itemsize):
        prefetch(cached, start + at)


@helper
def _softmax(scores, start, length, seen_from, seen_to, scale, softcap):
    """Turns one query's products into weights that are not yet normalised, and returns their sum."""
    if softcap:
        for at in range(start, start + length):
            scores[at] = math.tanh(scores[at] * scale / softcap) * softcap / scale
    for at in range(seen_from):
        scores[start + at] = HIDDEN
    for at in range(seen_to, length):
        scores[start + at] = HIDDEN

    peaks = splat(HIDDEN)
    for at in range(start, start + length, LANES):
        peaks = maximum(peaks, load(scores, at))
    peak, sums = splat(largest(peaks)), splat(0)
    for at in range(start, start + length, LANES):
        weights = exp((load(scores, at) - peak) * splat(scale))
        store(scores, at, weights)
        sums = sums + weights
    return total(sums)


@helper
def _attend_one(task, query, key, value, angles, norms, keys, values, table, positions, settings, output):
    scale, window, softcap = settings
    rows, heads, value_dim = output.shape
    kv_heads, _, dim = keys.shape
    group = heads // kv_heads
    head, row = divmod(task, rows)

    position = positions[row]
    first_seen = max(position + 1 - window, 0) if window else 0
    first_block, last_block = first_seen // BLOCK_SIZE, position // BLOCK_SIZE
    origin, length = first_block * BLOCK_SIZE, (last_block + 1 - first_block) * BLOCK_SIZE

    queries = np.empty((group + 1) * dim, np.float32)  # And, after them, the new key.
    for member in range(group):
        _prepare(query, head * group + member, row, norms[0], angles, queries, member * dim)
    _prepare(key, head, row, norms[1], angles, queries, group * dim)
    new_key = _block_start(keys, head, table[row, last_block]) + position % BLOCK_SIZE * dim
    for at in range(0, dim, LANES):
        store(keys, new_key + at, load(queries, group * dim + at))
    new_value = _block_start(values, head, table[row, last_block]) + position % BLOCK_SIZE * value_dim
    source, head_stride, row_stride = value
    for at in range(0, value_dim, LANES):
        store(values, new_value + at, load(source, head * head_stride + row * row_stride + at))

    scores = np.empty(group * length, np.float32)
    for block in range(first_block, last_block + 1):
        start = _block_start(keys, head, table[row, block])
        for member in range(group):
            _prefetch_share(keys, head, table[row, min(block + 2, last_block)], member, group)
            products = _block_scores(queries, member * dim, keys, start, dim)
            store(scores, member * length + block * BLOCK_SIZE - origin, products)

    totals = np.empty(group, np.float32)
    for member in range(group):
        _prefetch_share(values, head, table[row, first_block], member, group)
        seen = first_seen - origin, position + 1 - origin
        totals[member] = _softmax(scores, member * length, length, seen[0], seen[1], scale, softcap)

    sums = np.zeros(group * value_dim, np.float32)
    for block in range(first_block, last_block + 1):
        start = _block_start(values, head, table[row, block])
        for member in range(group):
            _prefetch_share(values, head, table[row, min(block + 2, last_block)], member, group)
            weight = member * length + block * BLOCK_SIZE - origin
            _add_block(scores, weight, values, start, value_dim, sums, member * value_dim)

    for member in range(group):
        start = (row * heads + head * group + member) * value_dim
        for at in range(0, value_dim, LANES):
            store(output, start + at, load(sums, member * value_dim + at) / splat(totals[member]))


_attend_all = parallel(_attend_one)


@kernel
def _attend(team, query, key, value, angles, norms, keys, values, table, positions, settings, output):
    arguments = (query, key, value, angles, norms, keys, values, table, positions, settings, output)
    _attend_all(team, len(keys) * len(positions), arguments)
