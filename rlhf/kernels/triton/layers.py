"""Norms and gated activations, in one launch each."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from rlhf.kernels.layers import Activation
from rlhf.kernels.types import Norm

GATED_BLOCK = 1024


def rms_norm(hidden: Tensor, norm: Norm, residual: Tensor | None = None) -> Tensor:
    hidden = hidden.contiguous()
    residual = None if residual is None else residual.contiguous()
    output = torch.empty_like(hidden)
    width = hidden.shape[-1]
    rows = hidden.numel() // width
    block = triton.next_power_of_2(width)
    warps = min(max(block // 256, 1), 16)
    _rms_norm[(rows,)](hidden, norm.weight, residual, output, norm.eps, width, block, num_warps=warps)
    return output


@triton.jit
def _rms_norm(hidden, weight, residual, output, eps, WIDTH: tl.constexpr, BLOCK: tl.constexpr):
    columns = tl.arange(0, BLOCK)
    cells = tl.program_id(0).to(tl.int64) * WIDTH + columns
    real = columns < WIDTH
    values = tl.load(hidden + cells, real, other=0).to(tl.float32)
    weights = tl.load(weight + columns, real).to(tl.float32)
    result = values * tl.rsqrt(tl.sum(values * values) / WIDTH + eps) * weights
    if residual is not None:
        result += tl.load(residual + cells, real).to(tl.float32)
    tl.store(output + cells, result, real)


def gated(gate_and_up: Tensor, activation: Activation) -> Tensor:
    width = gate_and_up.shape[-1] // 2
    output = gate_and_up.new_empty(*gate_and_up.shape[:-1], width)
    grid = (output.numel() // width, triton.cdiv(width, GATED_BLOCK))
    _gated[grid](gate_and_up.contiguous(), output, width, GATED_BLOCK, activation == "silu")
    return output


@triton.jit
def _gated(gate_and_up, output, WIDTH: tl.constexpr, BLOCK: tl.constexpr, IS_SILU: tl.constexpr):
    row = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    real = columns < WIDTH
    gate = tl.load(gate_and_up + row * 2 * WIDTH + columns, real).to(tl.float32)
    up = tl.load(gate_and_up + (row * 2 + 1) * WIDTH + columns, real).to(tl.float32)
    # GELU's (1 + tanh(x)) / 2 is sigmoid(2x), and the constant is 2 sqrt(2 / pi).
    argument = gate if IS_SILU else 1.5957691216057308 * (gate + 0.044715 * gate * gate * gate)
    tl.store(output + row * WIDTH + columns, gate * tl.sigmoid(argument) * up, real)


@triton.jit
def soft_capped(values, SOFTCAP: tl.constexpr):
    """`SOFTCAP * tanh(values / SOFTCAP)`, if there is a cap."""
    if SOFTCAP > 0:
        values = SOFTCAP * (2 * tl.sigmoid(values * (2 / SOFTCAP)) - 1)
    return values
