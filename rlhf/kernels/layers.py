"""A decoder layer's work between its products, without gradients."""

from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor

from rlhf.kernels.types import AttentionCall, Norm, Rotary

Activation = Literal["silu", "gelu_tanh"]


def rms_norm(hidden: Tensor, norm: Norm, residual: Tensor | None = None) -> Tensor:
    """Any residual is added to the result."""
    length = torch.linalg.vector_norm(hidden, dim=-1, keepdim=True, dtype=torch.float32)
    inverse_rms = length.square_().div_(hidden.shape[-1]).add_(norm.eps).rsqrt_()
    result = (hidden * inverse_rms).mul_(norm.weight)
    if residual is not None:
        result.add_(residual)
    return result.to(hidden.dtype)


def _activate(values: Tensor, activation: Activation) -> Tensor:
    return F.silu(values) if activation == "silu" else F.gelu(values, approximate="tanh")


def gated(gate_and_up: Tensor, activation: Activation) -> Tensor:
    """`activation(gate) * up`, from the two side by side."""
    gate, up = gate_and_up.chunk(2, dim=-1)
    return _activate(gate, activation).mul_(up)


def rotated(call: AttentionCall, rotary: Rotary) -> AttentionCall:
    """The call with the heads' norms and the rotary embedding applied."""
    query, key = call.query, call.key
    if rotary.norms:
        query, key = rms_norm(query, rotary.norms[0]), rms_norm(key, rotary.norms[1])
    if rotary.angles:
        query, key = _rotate(query, *rotary.angles), _rotate(key, *rotary.angles)
    return call._replace(query=query, key=key)


def _rotate(heads: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    width = cos.shape[-1]
    turning, resting = heads[..., :width], heads[..., width:]
    first, second = turning.chunk(2, dim=-1)
    turned = torch.cat([-second, first], dim=-1).mul_(sin).addcmul_(turning, cos)
    return turned if width == heads.shape[-1] else torch.cat([turned, resting], dim=-1)
