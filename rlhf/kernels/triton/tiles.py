"""How much of an attention one program takes at a time: what fits a card's registers and shared memory."""

from typing import NamedTuple

import torch
import triton

from rlhf.kernels.types import AttentionShape


class Gpu(NamedTuple):
    capability: int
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


def block_of(size: int) -> int:
    """A side of a product in Triton is a power of two, and at least 16."""
    return max(16, triton.next_power_of_2(size))


def tile_for(shape: AttentionShape, dtype: torch.dtype, card: Gpu, one_row: bool) -> Tile:
    dim, fewest = block_of(max(shape.key_dim, shape.value_dim)), block_of(shape.queries_per_key)
    if card.capability < 80 or dtype == torch.float32:  # No tensor cores, so the operands take many registers.
        return Tile(fewest, 16, warps=8, stages=1)
    queries = fewest if one_row else max(fewest, min(64, 8192 // dim))
    return Tile(queries, max(16, min(64, 8192 // dim)), warps=4 if dim <= 128 else 8, stages=3 if dim <= 128 else 2)
