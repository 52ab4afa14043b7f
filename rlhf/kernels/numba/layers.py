"""`kernels.layers` for a CPU, each in one pass."""

import math

import numpy as np
import torch
from torch import Tensor

from rlhf.kernels import layers as plain
from rlhf.kernels.layers import Activation
from rlhf.kernels.numba.threads import parallel, team
from rlhf.kernels.numba.vectors import LANES, as_array, exp, fma, helper, kernel, load, maximum, splat, store, total
from rlhf.kernels.types import Norm

ROWS_AT_A_TIME = 16
GELU_SCALE = 2 * math.sqrt(2 / math.pi)


def rms_norm(hidden: Tensor, norm: Norm, residual: Tensor | None = None) -> Tensor:
    width = hidden.shape[-1]
    if width % LANES or norm.weight.dim() > 1:
        return plain.rms_norm(hidden, norm, residual)
    hidden = hidden.contiguous()
    result = torch.empty_like(hidden)
    _rms_norm(as_array(hidden).reshape(-1, width), norm.weight.numpy(), norm.eps, as_array(result).reshape(-1, width))
    return result if residual is None else result.add_(residual)


def gated(gate_and_up: Tensor, activation: Activation) -> Tensor:
    rows, width = len(gate_and_up), gate_and_up.shape[1] // 2
    if width % LANES:
        return plain.gated(gate_and_up, activation)
    result = gate_and_up.new_empty(rows, width)
    _gated(team(), as_array(gate_and_up.contiguous()), activation == "silu", as_array(result))
    return result


@helper
def normalize(source, source_start, weight, eps, target, target_start):
    """The RMS norm of one row, which has the length of `weight`."""
    squares = splat(0)
    for at in range(0, len(weight), LANES):
        values = load(source, source_start + at)
        squares = fma(values, values, squares)
    inverse_rms = splat(1 / np.sqrt(total(squares) / len(weight) + eps))
    for at in range(0, len(weight), LANES):
        store(target, target_start + at, load(source, source_start + at) * inverse_rms * load(weight, at))


@kernel
def _rms_norm(hidden, weight, eps, result):
    for start in range(0, hidden.size, len(weight)):
        normalize(hidden, start, weight, eps, result, start)


@helper
def _gate_rows(index, _thread, gate_and_up, is_silu, result):
    rows, width = result.shape
    for row in range(index * ROWS_AT_A_TIME, min((index + 1) * ROWS_AT_A_TIME, rows)):
        for at in range(0, width, LANES):
            gate, up = load(gate_and_up, 2 * row * width + at), load(gate_and_up, (2 * row + 1) * width + at)
            # GELU's tanh form is a sigmoid too.
            logit = gate if is_silu else gate * fma(gate * gate, splat(0.044715 * GELU_SCALE), splat(GELU_SCALE))
            odds_against = exp(splat(0) - maximum(splat(-80), logit))
            store(result, row * width + at, gate / (splat(1) + odds_against) * up)


_gate_all_rows = parallel(_gate_rows)


@kernel
def _gated(team, gate_and_up, is_silu, result):
    _gate_all_rows(team, math.ceil(len(result) / ROWS_AT_A_TIME), (gate_and_up, is_silu, result))
