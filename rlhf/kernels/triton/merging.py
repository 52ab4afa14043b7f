"""Merges the results of each row's spans by log-sum-exp, many at a time."""

import triton
import triton.language as tl
from torch import Tensor

from rlhf.kernels.triton.kv_cache import EARLY_COUNT, span_at
from rlhf.kernels.triton.logits import MASKED

PART_BLOCK = 32
MAX_VALUE_BLOCK = 128


def merge_parts(addresses: Tensor, parts: Tensor, totals: Tensor, output: Tensor) -> None:
    """From [parts, rows, heads, dim] and the log of each softmax's total, into [rows, heads, dim]."""
    rows, heads, dim = output.shape
    value_block = min(triton.next_power_of_2(dim), MAX_VALUE_BLOCK)
    grid = (rows * heads, triton.cdiv(dim, value_block))
    _merge_parts[grid](addresses, parts, totals, output, heads, dim, PART_BLOCK, value_block)


@triton.jit
def _merge_parts(
    addresses,
    parts,
    totals,
    output,
    HEADS: tl.constexpr,
    DIM: tl.constexpr,
    PART_BLOCK: tl.constexpr,
    VALUE_BLOCK: tl.constexpr,
):
    cell = tl.program_id(0)  # An index in [rows, heads].
    dims = tl.program_id(1) * VALUE_BLOCK + tl.arange(0, VALUE_BLOCK)
    _, _, _, _, last_part = span_at(addresses, tl.load(addresses + EARLY_COUNT) + cell // HEADS)

    peak = tl.full([], MASKED, tl.float32)
    total = tl.zeros([], tl.float32)
    result = tl.zeros([VALUE_BLOCK], tl.float32)
    for first in range(0, last_part + 1, PART_BLOCK):
        part = first + tl.arange(0, PART_BLOCK)
        at, is_written = part * tl.num_programs(0) + cell, part <= last_part
        log_totals = tl.load(totals + at, is_written, other=MASKED)
        results = tl.load(parts + at[:, None] * DIM + dims, is_written[:, None] & (dims < DIM), other=0)
        new_peak = tl.maximum(peak, tl.max(log_totals))
        decay, shares = tl.exp(peak - new_peak), tl.exp(log_totals - new_peak)
        total = total * decay + tl.sum(shares)
        result = result * decay + tl.sum(results * shares[:, None], 0)
        peak = new_peak
    tl.store(output + cell * DIM + dims, result / total, dims < DIM)
