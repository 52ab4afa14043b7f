"""The decoder layer that most families share, in ten launches instead of sixty."""

from dataclasses import dataclass
from typing import cast

import torch
from torch import Tensor, nn

from rlhf.kernels.decoding import Kernels
from rlhf.kernels.layers import Activation
from rlhf.kernels.types import Attend, AttentionCall, AttentionShape, Norm, Rotary
from rlhf.models.fusions import NormFormula
from rlhf.runtime.tensors import whole
from rlhf.sampling.engine.fused.modules import Projection


class FusedNorm(nn.Module):
    """It has no weight until `load` takes it from the trainer's norm."""

    norm: Norm

    def __init__(self, source: nn.Module, formula: NormFormula, kernels: Kernels) -> None:
        super().__init__()
        self.sources = [source]  # A list, so that it does not become a child.
        self.formula = formula
        self.kernels = kernels

    @property
    def weight(self) -> Tensor:
        """Some layers ask it for its type."""
        return self.norm.weight

    def load(self, device: torch.device) -> None:
        trained_weight = self.sources[0].get_parameter("weight")
        is_loaded = hasattr(self, "norm")
        if is_loaded and not trained_weight.requires_grad:
            return
        weight = whole(trained_weight).to(device, torch.float32) + self.formula.offset
        if is_loaded:
            self.norm.weight.copy_(weight)  # A graph holds its address.
        else:
            self.norm = Norm(weight, self.formula.eps)

    def forward(self, hidden: Tensor, residual: Tensor | None = None) -> Tensor:
        return self.kernels.rms_norm(hidden, self.norm, residual)


@dataclass(frozen=True)
class LayerSpec:
    """The ways in which the families' layers differ."""

    layer: int
    shape: AttentionShape
    scale: float
    window: int | None
    softcap: float | None
    rotates: bool
    activation: Activation | None
    """None keeps the model's own MLP, such as a mixture of experts."""


class FusedLayer(nn.Module):
    def __init__(self, layer: nn.Module, spec: LayerSpec, kernels: Kernels) -> None:
        """`layer` is the model's own, with stand-ins already in place of its linear layers and norms."""
        super().__init__()
        self.spec = spec
        self.kernels = kernels

        attention = layer.get_submodule("self_attn")
        self.attention_norm = _norm(layer, "input_layernorm")
        self.qkv = _joined(attention, "qkv_proj", ["q_proj", "k_proj", "v_proj"])
        self.attention_output = _projection(attention, "o_proj")
        has_head_norms = hasattr(attention, "q_norm")
        self.query_norm = _norm(attention, "q_norm") if has_head_norms else None
        self.key_norm = _norm(attention, "k_norm") if has_head_norms else None

        # Gemma has a norm after each half too, and gives the usual name to another one.
        has_four_norms = hasattr(layer, "pre_feedforward_layernorm")
        self.after_attention = _norm(layer, "post_attention_layernorm") if has_four_norms else None
        self.mlp_norm = _norm(layer, "pre_feedforward_layernorm" if has_four_norms else "post_attention_layernorm")
        self.after_mlp = _norm(layer, "post_feedforward_layernorm") if has_four_norms else None

        mlp = layer.get_submodule("mlp")
        if spec.activation:
            self.gate_and_up = _joined(mlp, "gate_up_proj", ["gate_proj", "up_proj"])
            self.down = _projection(mlp, "down_proj")
        else:
            self.mlp = mlp

    def forward(
        self,
        hidden_states: Tensor,
        *_: object,
        position_embeddings: tuple[Tensor, Tensor],
        rlhf_attend: Attend,
        **__: object,
    ) -> Tensor:
        """transformers calls this as it would its own layer, with a batch of one row."""
        hidden = hidden_states[0]
        hidden = self._add_attention(hidden, position_embeddings, rlhf_attend)
        hidden = self._add_mlp(hidden)
        return hidden[None]

    def _add_attention(self, hidden: Tensor, position_embeddings: tuple[Tensor, Tensor], attend: Attend) -> Tensor:
        spec, shape = self.spec, self.spec.shape
        projected = self.qkv(self.attention_norm(hidden))
        heads = projected.unflatten(1, (-1, shape.key_dim)).transpose(0, 1)
        query, key, value = heads.split([shape.heads, shape.kv_heads, shape.kv_heads])
        call = AttentionCall(spec.layer, query, key, value, spec.scale, spec.window, spec.softcap)
        attended = attend(call, self._rotary(position_embeddings))
        return _add(hidden, attended.flatten(1), self.attention_output, self.after_attention)

    def _rotary(self, position_embeddings: tuple[Tensor, Tensor]) -> Rotary:
        angles = norms = None
        if self.spec.rotates:
            cos, sin = position_embeddings
            angles = (cos[0], sin[0])
        if self.query_norm and self.key_norm:
            norms = (self.query_norm.norm, self.key_norm.norm)
        return Rotary(angles, norms)

    def _add_mlp(self, hidden: Tensor) -> Tensor:
        normalised = self.mlp_norm(hidden)
        if self.spec.activation:
            activated = self.kernels.gated(self.gate_and_up(normalised), self.spec.activation)
            return _add(hidden, activated, self.down, self.after_mlp)
        change = self.mlp(normalised[None])[0]
        return self.after_mlp(change, hidden) if self.after_mlp else hidden.add_(change)


def _norm(module: nn.Module, name: str) -> FusedNorm:
    return cast(FusedNorm, module.get_submodule(name))


def _projection(module: nn.Module, name: str) -> Projection:
    return cast(Projection, module.get_submodule(name))


def _joined(module: nn.Module, joined_name: str, separate_names: list[str]) -> Projection:
    """One projection for several that read the same input. Some families have joined them already."""
    if hasattr(module, joined_name):
        return _projection(module, joined_name)
    return Projection([source for name in separate_names for source in _projection(module, name).sources])


def _add(residual: Tensor, inputs: Tensor, projection: Projection, norm: FusedNorm | None) -> Tensor:
    """`residual + norm(projection(inputs))`."""
    if norm:
        return norm(projection(inputs), residual)
    return projection.add_to(residual, inputs)
