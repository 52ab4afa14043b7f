"""Takes a loaded model to its device, its precision and its path."""

import copy
from collections.abc import Container, Mapping
from typing import TypeVar

import torch
from torch import Tensor, nn

from rlhf.errors import UserError
from rlhf.kernels.products import narrow_where_exact, use_faster_products
from rlhf.models.backbone import Backbone
from rlhf.models.cpu_layers import use_cpu_kernels
from rlhf.models.experts import choose_experts
from rlhf.models.layers import checkpoint_layers, fuse_gelu
from rlhf.models.lm_head import choose_softmax
from rlhf.models.loading.source import quiet_transformers
from rlhf.models.packed.batching import Example
from rlhf.models.packed.fast_path import choose_path, probe_output, random_tokens
from rlhf.models.packed.hybrids import keep_fla_to_16_bits
from rlhf.models.peft.lora import trial_adapter
from rlhf.models.policy import Policy
from rlhf.models.proof_cache import ProofRecord
from rlhf.models.value_model import ValueModel
from rlhf.models.verify import find_problem
from rlhf.runtime.distributed.parallel import shard
from rlhf.runtime.precision import add_dither, rounded
from rlhf.runtime.runtime import Runtime
from rlhf.types import ModelInput

Module = TypeVar("Module", bound=nn.Module)
Part = TypeVar("Part", nn.Module, nn.Parameter)
SEES_LATER = "its tokens see later ones"
POLICY_LIMIT = 5e-3
"""In nats. Rounding moves a log-probability by less, in TF32 too."""
SCORER_LIMIT = 1e-5
"""Strict, since a scorer that is wrongly taken to see later tokens only has its padding masked."""


def prepare_model(backbone: Backbone, runtime: Runtime, max_length: int, *, fast_path: bool = True) -> None:
    """Picks the model's path and precision. A model that is going to be sharded stays on the CPU until then."""
    backbone.awaits_sharding = runtime.sharded
    if not runtime.sharded:
        backbone.to(runtime.device)
        backbone.device = runtime.device
    keep_fla_to_16_bits(backbone)
    _prepare_vision(backbone, runtime)
    is_encoder = isinstance(backbone, ValueModel) and not backbone.is_decoder
    if not is_encoder:
        with backbone.in_float32():
            check_causality(backbone)
    if fast_path and not is_encoder:
        _speed_up(backbone, runtime, max_length)
    elif fast_path and (runtime.device.type, runtime.dtype) == ("cpu", torch.float32):
        use_faster_products(backbone)
    backbone.device = runtime.device
    backbone.compute_dtype = runtime.dtype


def _prepare_vision(backbone: Backbone, runtime: Runtime) -> None:
    if backbone.expects_pictures:
        backbone.loaded_vision(runtime)
    # A picture has up to 16 patches for each of its tokens, whose activations no budget of tokens would bound.
    stacks = [part for tower in backbone.towers for part in tower.modules() if isinstance(part, nn.ModuleList)]
    checkpoint_layers(layer for stack in stacks for layer in stack)


def _speed_up(backbone: Backbone, runtime: Runtime, max_length: int) -> None:
    with backbone.in_float32(), trial_adapter(backbone):
        choose_path(backbone, max_length, runtime.device, runtime.dtype)
    if not all(runtime.processes.gather(backbone.uses_packing)):  # The processes must cut micro-batches alike.
        backbone.use_attention(None)
    fuse_gelu(backbone)
    if backbone.uses_packing and runtime.device.type == "cpu":
        use_cpu_kernels(backbone, runtime.dtype)
    if isinstance(backbone, Policy) and backbone.chunked_head:
        backbone.softmax = choose_softmax(runtime.device, runtime.dtype)
    if runtime.device.type == "cpu":
        use_faster_products(backbone)
    if (runtime.device.type, runtime.dtype) != ("cpu", torch.float32):
        choose_experts(backbone, runtime.device, runtime.dtype)


def reference_copy(policy: Policy, dtype: torch.dtype) -> Policy:
    """It computes the same bits as the policy does at the start, so that the KL between them is not one of rounding.

    So it holds in `dtype` only the matrices that autocast would cast. Under FSDP2 both models cast every weight.
    """
    uncast: set[Tensor] = {weight for weight in policy.parameters() if weight.dim() < 2}
    uncast |= {module.weight for module in policy.modules() if isinstance(module, nn.Embedding | nn.Conv1d)}
    reference = frozen_copy(policy, dtype, kept_wide=uncast)
    if (policy.device.type, dtype) == ("cpu", torch.float32) and not policy.awaits_sharding:
        for layer in reference.layers():
            narrow_where_exact(layer)
    return reference


def frozen_copy(
    module: Module, dtype: torch.dtype, device: torch.device | None = None, kept_wide: Container[Tensor] = frozenset()
) -> Module:
    """Casts weights only: rotary frequencies and other buffers keep their precision.

    A model that awaits sharding is cast and copied by that, one layer at a time, so here its copy takes no memory.
    """
    shares = isinstance(module, Backbone) and module.awaits_sharding
    copies = {}
    for weight in module.parameters():
        if shares:
            converted = weight.detach()
        elif weight in kept_wide:
            converted = add_dither(weight.detach().clone(), dtype)  # As `Learner` does to the original.
        else:
            converted = rounded(weight.detach().to(device or weight.device, copy=True), dtype)
        copies[weight] = nn.Parameter(converted, requires_grad=False)
    duplicate = copy_with(module, copies)
    return duplicate if device is None else duplicate.to(device)


def copy_with(module: Module, replacements: Mapping[Part, Part]) -> Module:
    """A copy in which these modules or weights are replaced. All other weights are shared with the original."""
    # deepcopy takes what its memo holds for an object as that object's copy.
    memo: dict[int, object] = {id(weight): weight for weight in module.parameters()}
    memo |= {id(old): new for old, new in replacements.items()}
    return copy.deepcopy(module, memo)


def freeze(backbone: Backbone, runtime: Runtime) -> None:
    """Shards or offloads a model that is only ever read, as the run asks."""
    backbone.requires_grad_(False)
    if runtime.sharded:
        backbone.awaits_sharding = False
        shard(backbone, backbone.layers(), runtime, offload=runtime.offload_frozen)
    elif runtime.offload_frozen:
        backbone.cpu()


@torch.no_grad()
def check_causality(backbone: Backbone) -> None:
    """Sets `is_causal`. A policy has to be, or it would learn to read its targets off the later tokens."""
    record = ProofRecord("causality", backbone)
    if record.has_passed:
        backbone.is_causal = True
        return
    start, *ends = (random_tokens(backbone.model, 6, seed) for seed in range(3))
    examples = [Example(ModelInput(start), end, read=range(len(start) - 1), targets=start[1:]) for end in ends]
    limit = POLICY_LIMIT if isinstance(backbone, Policy) else SCORER_LIMIT

    def check() -> str | None:
        with quiet_transformers():
            one, other = probe_output(backbone, examples).chunk(2)
        return SEES_LATER if (one - other).abs().max() > limit else None

    problem = find_problem(check)
    backbone.is_causal = problem is None
    if not problem:
        record.note_pass()
    if not problem or not isinstance(backbone, Policy):
        return
    name = type(backbone.model).__name__
    if problem == SEES_LATER:
        raise UserError(
            f"model.name: {name} cannot be trained to write text from left to right: {problem}. "
            "Give a causal language model. An encoder such as BERT can serve as a reward model."
        )
    raise UserError(
        f"model.name: {name} fails on a plain pass over token ids: {problem.rstrip('.')}. "
        "Give a model that needs no other input, or try train.precision=fp32."
    )
