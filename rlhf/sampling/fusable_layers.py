"""Finds the layers that `FusedLayer` computes too. Names are only a hint: each layer has to give the same numbers."""

from collections.abc import Iterator
from contextlib import ExitStack
from functools import partial
from itertools import product
from typing import Any, get_args

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from rlhf.kernels.decoding import torch_kernels
from rlhf.kernels.layers import Activation, rotated
from rlhf.kernels.types import AttentionCall, AttentionShape, Rotary
from rlhf.models.fast_path import probe_prompts
from rlhf.models.placement import frozen_copy
from rlhf.models.policy import Policy
from rlhf.models.proofs import find_problem, relative_error
from rlhf.sampling.fused_layer import FusedLayer, LayerSpec
from rlhf.sampling.stand_ins import load_stand_ins, mirror, stand_ins

Arguments = tuple[tuple[Any, ...], dict[str, Any]]

TOLERANCE = 1e-3
MAGNIFIED = 1e3


@torch.no_grad()
def fusable_layers(policy: Policy, device: torch.device) -> dict[nn.Module, LayerSpec]:
    """The comparisons run on `device`, in float32, one layer at a time."""
    layers = [layer for layer in policy.layers() if hasattr(getattr(layer, "self_attn", None), "o_proj")]
    forms: dict[nn.Module, LayerSpec] = {}

    def find(layer: nn.Module, arguments: Arguments) -> None:
        if form := _form(frozen_copy(layer, torch.float32, device), arguments, device):
            forms[layer] = form

    for layer, arguments in _arguments(policy, layers).items():
        find_problem(partial(find, layer, arguments))
    return forms


def _arguments(policy: Policy, layers: list[nn.Module]) -> dict[nn.Module, Arguments]:
    """What the model calls each of these layers with."""
    seen: dict[nn.Module, Arguments] = {}
    ids = torch.tensor(probe_prompts(policy.model)[0][:5], device=next(policy.parameters()).device)
    positions = 7 * torch.arange(len(ids), device=ids.device)

    def note(layer: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        seen[layer] = (args, kwargs)

    with ExitStack() as stack:
        for layer in layers:
            stack.enter_context(layer.register_forward_pre_hook(note, with_kwargs=True))
        if layers:
            policy.run_flat(ids, positions, partial(_record, []))
    return seen


def _form(layer: Any, arguments: Arguments, device: torch.device) -> LayerSpec | None:
    def widened(tensor: Tensor) -> Tensor:
        return tensor.to(device, torch.float32 if tensor.is_floating_point() else tensor.dtype)

    arguments = tree_map_only(Tensor, widened, arguments)
    generator = torch.Generator().manual_seed(0)
    for weight in layer.parameters():  # Weights of 1 and biases of 0 would hide where they are applied.
        if weight.dim() == 1:
            weight += 0.3 * torch.randn(weight.shape, generator=generator).to(device)
    hidden = torch.randn(arguments[0][0].shape, generator=generator).to(device)

    # With large outputs from the norms, any clamp shows.
    norms = {weight: nn.Parameter(weight * MAGNIFIED) for name, weight in layer.named_parameters() if "norm" in name}
    versions = (layer, mirror(layer, norms))

    def problem(version: nn.Module, form: LayerSpec) -> str | None:
        fused = FusedLayer(mirror(version, stand_ins(version, torch_kernels())), form, torch_kernels())
        load_stand_ins(fused, torch.float32, device, may_share=True, packs=False)
        found, expected = (_probe(one, hidden, arguments)[1] for one in (fused, version))
        return None if relative_error(found, expected) < TOLERANCE else "it differs"

    for form in _candidates(_probe(layer, hidden, arguments)[0]):
        if not any(find_problem(partial(problem, version, form)) for version in versions):
            return form
    return None


def _candidates(call: AttentionCall) -> Iterator[LayerSpec]:
    for activation, rotates in product((*get_args(Activation), None), (True, False)):
        yield LayerSpec(call.layer, AttentionShape.of(call), call.scale, call.window, call.softcap, rotates, activation)


def _probe(layer: nn.Module, hidden: Tensor, arguments: Arguments) -> tuple[AttentionCall, list[Tensor]]:
    """The layer's call for attention; and what it adds to `hidden`, with every query, key and value."""
    (_, *args), kwargs = arguments
    calls: list[AttentionCall] = []
    output = layer(hidden.clone(), *args, **(kwargs | {"rlhf_attend": partial(_record, calls)}))
    return calls[0], [output - hidden, *(tensor for call in calls for tensor in (call.query, call.key, call.value))]


def _record(calls: list[AttentionCall], call: AttentionCall, rotary: Rotary | None = None) -> Tensor:
    """Stands in for attention, whose softmax would magnify rounding errors in large inputs."""
    calls.append(rotated(call, rotary) if rotary else call)
    return call.value.repeat_interleave(len(call.query) // len(call.value), dim=0).transpose(0, 1).contiguous()
