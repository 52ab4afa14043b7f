"""How much of an attention one program takes at a time: what fits a GPU's registers and shared memory."""

from typing import NamedTuple

import torch
import triton

from rlhf.kernels.types import AttentionShape

TILE_VALUES = 8192
"""The most values of queries, or of keys, that a program holds."""


class Gpu(NamedTuple):
    capability: int
    """As in sm90."""
    processors: int

    @classmethod
    def of(cls, device: torch.device) -> "Gpu":
        if device.type != "cuda":  # Triton's interpreter.
            return cls(90, 2)
        properties = torch.cuda.get_device_properties(device)
        return cls(10 * properties.major + properties.minor, properties.multi_processor_count)


class Tile(NamedTuple):
    queries: int
    tokens: int
    warps: int
    stages: int


def block_size_for(size: int) -> int:
    """A side of a product in Triton is a power of two, and at least 16."""
    return max(16, triton.next_power_of_2(size))


def tile_for(shape: AttentionShape, dtype: torch.dtype, gpu: Gpu, one_row: bool) -> Tile:
    dim = block_size_for(max(shape.key_dim, shape.value_dim))
    fewest_queries = block_size_for(shape.queries_per_key)
    if gpu.capability < 80 or dtype == torch.float32:  # No tensor cores, so the operands take many registers.
        return Tile(fewest_queries, tokens=16, warps=8, stages=1)
    longest_side = min(64, TILE_VALUES // dim)
    queries = fewest_queries if one_row else max(fewest_queries, longest_side)
    tokens = max(16, longest_side)
    if dim <= 128:
        return Tile(queries, tokens, warps=4, stages=3)
    return Tile(queries, tokens, warps=8, stages=2)
