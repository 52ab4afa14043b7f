"""The one function that we register with transformers, and the portable attention over a layout."""

from collections.abc import Callable
from typing import cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import AttentionInterface

from rlhf.kernels.types import AttentionCall
from rlhf.models.layout import Layout

IMPLEMENTATION = "rlhf_packed"

AttentionKernel = Callable[[Layout, AttentionCall], Tensor]
"""Attention over a packed row. Returns [T, heads, value_dim]."""


def _registered_attention(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    *,
    rlhf_attend: Callable[[AttentionCall], Tensor] | None = None,
    scaling: float | None = None,
    sliding_window: int | None = None,
    softcap: float | None = None,
    **others: object,
) -> tuple[Tensor, None]:
    """Each attention layer calls this. It hands over to `rlhf_attend`, which we gave the model as a keyword."""
    if rlhf_attend is None:
        raise NotImplementedError("it does not pass keyword arguments down to its attention")
    if attention_mask is not None or any(others.get(name) is not None for name in ("s_aux", "position_bias")):
        raise NotImplementedError("its attention has sinks, a bias or a mask of its own")
    scale = query.shape[-1] ** -0.5 if scaling is None else scaling
    # Under autocast the rotary embedding leaves queries and keys in float32.
    query, key = query.to(value.dtype), key.to(value.dtype)
    # With its own number, each layer would be compiled anew. Only a cache needs it.
    layer = -1 if torch.compiler.is_compiling() else cast(int, module.layer_idx)
    call = AttentionCall(layer, query.squeeze(0), key.squeeze(0), value.squeeze(0), scale, sliding_window, softcap)
    return rlhf_attend(call).unsqueeze(0).contiguous(), None


AttentionInterface.register(IMPLEMENTATION, _registered_attention)


@torch.compiler.disable
def portable_attention(layout: Layout, call: AttentionCall) -> Tensor:
    """Segment by segment, with public torch calls: any device, window and soft cap."""
    sizes = [segment.end - segment.start for segment in layout.segments]
    queries, keys, values = (tensor.split(sizes, dim=1) for tensor in (call.query, call.key, call.value))
    outputs = []
    for index, query in enumerate(queries):
        lineage = layout.lineage(index)
        key = torch.cat([keys[seen] for seen in lineage], dim=1)
        value = torch.cat([values[seen] for seen in lineage], dim=1)
        outputs.append(causal_attention(call._replace(query=query, key=key, value=value)))
    return torch.cat(outputs)


def causal_attention(call: AttentionCall) -> Tensor:
    """One sequence, whose queries are its last tokens."""
    positions = torch.arange(call.key.shape[1], device=call.key.device)
    distance = positions[-call.query.shape[1] :, None] - positions
    visible = (distance >= 0) & (distance < (call.window or len(positions)))
    repeats = len(call.query) // len(call.key)
    key = call.key.repeat_interleave(repeats, dim=0)
    value = call.value.repeat_interleave(repeats, dim=0)
    if call.softcap is None:
        output = F.scaled_dot_product_attention(call.query[None], key[None], value[None], visible, scale=call.scale)[0]
    else:
        scores = torch.tanh((call.query @ key.mT).float() * (call.scale / call.softcap)) * call.softcap
        weights = scores.masked_fill(~visible, -torch.inf).softmax(-1)
        output = weights.to(value.dtype) @ value
    return output.transpose(0, 1)
