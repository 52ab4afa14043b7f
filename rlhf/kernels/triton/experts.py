"""The products of a mixture of experts, in one launch each. Only the device knows which rows an expert has."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from rlhf.kernels.experts import FEW_ROWS
from rlhf.kernels.triton.paged_attention import Gpu

TILES_TOGETHER = 8
"""So many tiles of rows run side by side, and find one another's weights in the L2 cache."""


class MatmulTile(NamedTuple):
    """A program makes `height` by `width` of a product, and sums `depth` terms at a time."""

    height: int
    width: int
    depth: int
    warps: int
    stages: int

    def launch_options(self) -> dict[str, int]:
        sizes = {"TILE_HEIGHT": self.height, "TILE_WIDTH": self.width, "TILE_DEPTH": self.depth}
        return sizes | {"num_warps": self.warps, "num_stages": self.stages}


def _tile_for(inputs: Tensor, has_few_rows: bool) -> MatmulTile:
    if Gpu.of(inputs.device).capability < 80 or inputs.dtype == torch.float32:  # No tensor cores.
        return MatmulTile(16, 64, 16, warps=4, stages=2)
    if has_few_rows:
        return MatmulTile(32, 64, 128, warps=4, stages=3)
    return MatmulTile(128, 128, 32, warps=8, stages=4)


def product(inputs: Tensor, weights: Tensor, ends: Tensor) -> Tensor:
    """The weights of an expert that has no rows are not read."""
    experts, width, _ = weights.shape
    rows = len(inputs)
    outputs = inputs.new_empty(rows, width)
    tile = _tile_for(inputs, has_few_rows=rows <= FEW_ROWS * experts)
    most_tiles = rows // tile.height + min(experts, rows)  # Each expert's last tile may be part empty.
    grid = (TILES_TOGETHER, triton.cdiv(width, tile.width), triton.cdiv(most_tiles, TILES_TOGETHER))
    layout = (*weights.shape, *weights.stride(), triton.next_power_of_2(experts))
    _expert_product[grid](inputs, weights, ends, outputs, *layout, **tile.launch_options())
    return outputs


@triton.jit
def _expert_product(
    inputs,
    weights,
    ends,
    outputs,
    EXPERTS: tl.constexpr,
    WIDTH: tl.constexpr,
    DEPTH: tl.constexpr,
    EXPERT_STRIDE: tl.constexpr,
    WIDTH_STRIDE: tl.constexpr,
    DEPTH_STRIDE: tl.constexpr,
    EXPERT_BLOCK: tl.constexpr,
    TILE_HEIGHT: tl.constexpr,
    TILE_WIDTH: tl.constexpr,
    TILE_DEPTH: tl.constexpr,
):
    # The tiles are numbered through all experts' rows, and each program works out whose its own is.
    tile = tl.program_id(2) * tl.num_programs(0) + tl.program_id(0)
    experts = tl.arange(0, EXPERT_BLOCK)
    all_starts = tl.load(ends + experts - 1, (experts > 0) & (experts < EXPERTS), other=0)
    all_ends = tl.load(ends + experts, experts < EXPERTS, other=0)
    tile_counts = (all_ends - all_starts + TILE_HEIGHT - 1) // TILE_HEIGHT
    is_earlier = tl.cumsum(tile_counts, 0) <= tile
    expert = tl.sum(is_earlier.to(tl.int32))
    if expert >= EXPERTS:
        return
    own_tile = tile - tl.sum(tl.where(is_earlier, tile_counts, 0))
    start = tl.load(ends + expert - 1, expert > 0, other=0)

    rows = (start + own_tile * TILE_HEIGHT + tl.arange(0, TILE_HEIGHT)).to(tl.int64)[:, None]
    columns = (tl.program_id(1) * TILE_WIDTH + tl.arange(0, TILE_WIDTH))[None, :]
    real_rows = rows < tl.load(ends + expert)
    real_columns = columns < WIDTH
    matrix = weights + expert.to(tl.int64) * EXPERT_STRIDE
    total = tl.zeros((TILE_HEIGHT, TILE_WIDTH), tl.float32)
    for first_term in range(0, DEPTH, TILE_DEPTH):
        terms = first_term + tl.arange(0, TILE_DEPTH)
        left = tl.load(inputs + rows * DEPTH + terms[None, :], real_rows & (terms[None, :] < DEPTH), other=0.0)
        cells = terms[:, None] * DEPTH_STRIDE + columns * WIDTH_STRIDE
        right = tl.load(matrix + cells, real_columns & (terms[:, None] < DEPTH), other=0.0)
        total = tl.dot(left, right, total, input_precision="ieee")
    tl.store(outputs + rows * WIDTH + columns, total, real_rows & real_columns)


def weight_gradient(upstream: Tensor, inputs: Tensor, ends: Tensor) -> Tensor:
    height, width = upstream.shape[1], inputs.shape[1]
    gradient = inputs.new_empty(len(ends), height, width)
    tile = _tile_for(inputs, has_few_rows=False)
    grid = (triton.cdiv(width, tile.width), triton.cdiv(height, tile.height), len(ends))
    _expert_gradient[grid](upstream, inputs, ends, gradient, height, width, **tile.launch_options())
    return gradient


@triton.jit
def _expert_gradient(
    upstream,
    inputs,
    ends,
    gradient,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
    TILE_HEIGHT: tl.constexpr,
    TILE_WIDTH: tl.constexpr,
    TILE_DEPTH: tl.constexpr,
):
    expert = tl.program_id(2)
    start = tl.load(ends + expert - 1, expert > 0, other=0)
    end = tl.load(ends + expert)
    lines = (tl.program_id(1) * TILE_HEIGHT + tl.arange(0, TILE_HEIGHT))[:, None]
    columns = (tl.program_id(0) * TILE_WIDTH + tl.arange(0, TILE_WIDTH))[None, :]
    total = tl.zeros((TILE_HEIGHT, TILE_WIDTH), tl.float32)
    for first_row in range(start, end, TILE_DEPTH):
        rows = (first_row + tl.arange(0, TILE_DEPTH)).to(tl.int64)
        left = tl.load(upstream + rows[None, :] * HEIGHT + lines, (rows[None, :] < end) & (lines < HEIGHT), other=0.0)
        right = tl.load(inputs + rows[:, None] * WIDTH + columns, (rows[:, None] < end) & (columns < WIDTH), other=0.0)
        total = tl.dot(left, right, total, input_precision="ieee")
    matrix = gradient + expert.to(tl.int64) * HEIGHT * WIDTH
    tl.store(matrix + lines * WIDTH + columns, total, (lines < HEIGHT) & (columns < WIDTH))
