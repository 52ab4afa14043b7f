"""The decoder layer that most families share, in ten launches instead of sixty."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from rlhf.kernels.decoding import Kernels
from rlhf.kernels.layers import Activation
from rlhf.kernels.types import AttentionCall, AttentionShape, Norm, Rotary
from rlhf.models.fusions import NormFormula
from rlhf.runtime.tensors import whole
from rlhf.sampling.projection import Projection


class FusedNorm(nn.Module):
    """It has no weight until `load` takes it from the trainer's norm."""

    norm: Norm

    def __init__(self, source: nn.Module, formula: NormFormula, kernels: Kernels) -> None:
        super().__init__()
        self.sources, self.formula, self.kernels = [source], formula, kernels

    def load(self, device: torch.device) -> None:
        if hasattr(self, "norm") and not self.sources[0].weight.requires_grad:
            return
        weight = whole(self.sources[0].weight).to(device, torch.float32) + self.formula.offset
        if hasattr(self, "norm"):
            self.norm.weight.copy_(weight)
        else:
            self.norm = Norm(weight, self.formula.eps)

    def forward(self, hidden: Tensor, residual: Tensor | None = None) -> Tensor:
        return self.kernels.rms_norm(hidden, self.norm, residual)


@dataclass(frozen=True)
class LayerSpec:
    """What the shared layer leaves open."""

    layer: int
    shape: AttentionShape
    scale: float
    window: int | None
    softcap: float | None
    rotates: bool
    activation: Activation | None
    """None keeps the model's own MLP, such as a mixture of experts."""


class FusedLayer(nn.Module):
    def __init__(self, layer: Any, form: LayerSpec, kernels: Kernels) -> None:
        """`layer` is the model's own, with its linear layers and norms already turned into ours."""
        super().__init__()
        self.form, self.kernels = form, kernels
        attention, mlp = layer.self_attn, layer.mlp
        self.attention_norm = layer.input_layernorm
        self.qkv = _joined(attention, "qkv_proj", "q_proj", "k_proj", "v_proj")
        self.head_norms = nn.ModuleList([attention.q_norm, attention.k_norm] if hasattr(attention, "q_norm") else [])
        self.attention_output = attention.o_proj

        # Gemma has a norm after each half too, and gives the usual name to another one.
        has_four_norms = hasattr(layer, "pre_feedforward_layernorm")
        self.after_attention = layer.post_attention_layernorm if has_four_norms else None
        self.mlp_norm = layer.pre_feedforward_layernorm if has_four_norms else layer.post_attention_layernorm
        self.after_mlp = layer.post_feedforward_layernorm if has_four_norms else None
        if form.activation:
            self.gate_and_up, self.down = _joined(mlp, "gate_up_proj", "gate_proj", "up_proj"), mlp.down_proj
        else:
            self.mlp = mlp

    def forward(self, hidden_states: Tensor, *_: Any, position_embeddings: Any, rlhf_attend: Any, **__: Any) -> Tensor:
        hidden = hidden_states[0]
        attended = rlhf_attend(self._call(self.attention_norm(hidden)), self._rotary(position_embeddings))
        hidden = _add(hidden, attended.flatten(1), self.attention_output, self.after_attention)

        normalised = self.mlp_norm(hidden)
        if self.form.activation:
            inner = self.kernels.gated(self.gate_and_up(normalised), self.form.activation)
            return _add(hidden, inner, self.down, self.after_mlp)[None]
        change = self.mlp(normalised[None])[0]
        return (self.after_mlp(change, hidden) if self.after_mlp else hidden.add_(change))[None]

    def _call(self, normalised: Tensor) -> AttentionCall:
        form, shape = self.form, self.form.shape
        heads = self.qkv(normalised).unflatten(1, (-1, shape.key_dim)).transpose(0, 1)
        query, key, value = heads.split([shape.heads, shape.kv_heads, shape.kv_heads])
        return AttentionCall(form.layer, query, key, value, form.scale, form.window, form.softcap)

    def _rotary(self, position_embeddings: Any) -> Rotary:
        angles = (position_embeddings[0][0], position_embeddings[1][0]) if self.form.rotates else None
        norms: Any = tuple(module.norm for module in self.head_norms)
        return Rotary(angles, norms or None)


def _joined(module: Any, whole_name: str, *names: str) -> Projection:
    if hasattr(module, whole_name):
        return getattr(module, whole_name)
    return Projection([source for name in names for source in getattr(module, name).sources])


def _add(residual: Tensor, inputs: Tensor, projection: Projection, norm: FusedNorm | None) -> Tensor:
    return norm(projection(inputs), residual) if norm else projection.add_to(residual, inputs)
