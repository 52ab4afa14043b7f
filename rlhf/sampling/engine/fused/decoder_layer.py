"""The decoder layer that most families share, in ten launches instead of sixty.

Names are only a hint of which layers it can replace: each has to give the same numbers.
"""

from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from itertools import product
from typing import NamedTuple, cast, get_args

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from rlhf.kernels.decoding import Kernels, torch_kernels
from rlhf.kernels.layers import Activation, rotated
from rlhf.kernels.types import Attend, AttentionCall, AttentionShape, Rotary
from rlhf.models.packed.fast_path import probe_prompts
from rlhf.models.placement import copy_with, frozen_copy
from rlhf.models.policy import Policy
from rlhf.models.verify import find_problem, relative_error
from rlhf.sampling.engine.fused.modules import FusedNorm, Projection, load_stand_ins, stand_ins

TOLERANCE = 1e-3
NORM_MAGNIFICATION = 1e3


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


class _LayerInputs(NamedTuple):
    """What the model calls a layer with."""

    hidden: Tensor
    args: tuple[object, ...]
    kwargs: dict[str, object]


class _RecordedAttention:
    """Stands in for attention, whose softmax would magnify rounding errors in large inputs."""

    def __init__(self) -> None:
        self.calls: list[AttentionCall] = []

    def __call__(self, call: AttentionCall, rotary: Rotary | None = None) -> Tensor:
        self.calls.append(rotated(call, rotary) if rotary else call)
        values = call.value.repeat_interleave(AttentionShape.of(call).queries_per_key, dim=0)
        return values.transpose(0, 1).contiguous()


@torch.no_grad()
def fusable_layers(policy: Policy, device: torch.device) -> dict[nn.Module, LayerSpec]:
    """The comparisons run on `device`, in float32, one layer at a time."""
    layers = [layer for layer in policy.layers() if hasattr(getattr(layer, "self_attn", None), "o_proj")]
    if not layers:
        return {}
    specs: dict[nn.Module, LayerSpec] = {}

    def examine(layer: nn.Module, inputs: _LayerInputs) -> None:
        disposable = frozen_copy(layer, torch.float32, device)
        if spec := _matching_spec(disposable, inputs, device):
            specs[layer] = spec

    for layer, inputs in _layer_inputs(policy, layers).items():
        find_problem(partial(examine, layer, inputs))  # A layer that raises is of another kind, and stays as it is.
    return specs


def _layer_inputs(policy: Policy, layers: list[nn.Module]) -> dict[nn.Module, _LayerInputs]:
    seen: dict[nn.Module, _LayerInputs] = {}

    def note(layer: nn.Module, args: tuple[Tensor, ...], kwargs: dict[str, object]) -> None:
        if args:
            seen[layer] = _LayerInputs(args[0], args[1:], kwargs)

    device = next(policy.parameters()).device
    ids = torch.tensor(probe_prompts(policy.model)[0][:5], device=device)
    positions = 7 * torch.arange(len(ids), device=device)  # Far enough apart for a rotation to show.
    with policy.runnable(), ExitStack() as stack:
        for layer in layers:
            stack.enter_context(layer.register_forward_pre_hook(note, with_kwargs=True))
        policy.run_flat(ids, positions, _RecordedAttention())
    return seen


def _matching_spec(layer: nn.Module, inputs: _LayerInputs, device: torch.device) -> LayerSpec | None:
    """The first spec with which a fused layer gives this one's numbers. It changes the layer's weights."""

    def widened(tensor: Tensor) -> Tensor:
        return tensor.to(device, torch.float32 if tensor.is_floating_point() else tensor.dtype)

    generator = torch.Generator().manual_seed(0)
    for weight in layer.parameters():  # Weights of 1 and biases of 0 would hide where they are applied.
        if weight.dim() == 1:
            weight.add_(0.3 * torch.randn(weight.shape, generator=generator).to(device))
    hidden = torch.randn(inputs.hidden.shape, generator=generator).to(device)
    inputs = _LayerInputs(hidden, *tree_map_only(Tensor, widened, (inputs.args, inputs.kwargs)))

    versions = (layer, _with_magnified_norms(layer))
    call, _ = _run(layer, inputs)
    for spec in _candidates(call):
        problems = (find_problem(partial(_fusion_problem, version, spec, inputs)) for version in versions)
        if not any(problems):
            return spec
    return None


def _with_magnified_norms(layer: nn.Module) -> nn.Module:
    """With large outputs from the norms, any clamp shows."""
    weights = [weight for name, weight in layer.named_parameters() if "norm" in name]
    return copy_with(layer, {weight: nn.Parameter(weight * NORM_MAGNIFICATION) for weight in weights})


def _candidates(call: AttentionCall) -> Iterator[LayerSpec]:
    shape = AttentionShape.of(call)
    activations = (*get_args(Activation), None)
    for activation, rotates in product(activations, (True, False)):
        yield LayerSpec(call.layer, shape, call.scale, call.window, call.softcap, rotates, activation)


def _fusion_problem(layer: nn.Module, spec: LayerSpec, inputs: _LayerInputs) -> str | None:
    kernels = torch_kernels()
    fused = FusedLayer(copy_with(layer, stand_ins(layer, kernels)), spec, kernels)
    load_stand_ins(fused, torch.float32, inputs.hidden.device, may_share=True)
    _, found = _run(fused, inputs)
    _, expected = _run(layer, inputs)
    return None if relative_error(found, expected) < TOLERANCE else "it differs"


def _run(layer: nn.Module, inputs: _LayerInputs) -> tuple[AttentionCall, list[Tensor]]:
    """The layer's call for attention, and what to compare: the change that it makes, its queries, keys and values."""
    attention = _RecordedAttention()
    kwargs = inputs.kwargs | {"rlhf_attend": attention}
    output = layer(inputs.hidden.clone(), *inputs.args, **kwargs)
    results = [output - inputs.hidden]
    for call in attention.calls:
        results += [call.query, call.key, call.value]
    return attention.calls[0], results
