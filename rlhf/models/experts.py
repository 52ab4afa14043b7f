"""The function that we register with transformers for a mixture's experts, and its proof.

transformers' own computes in the weights' dtype, which is float32 if they are trained. On most GPUs it also waits for
the device, which no CUDA graph can hold.
"""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS

from rlhf.kernels.experts import FEW_ROWS, expert_product
from rlhf.models.verify import kernel_disagreement, verify

FAST = "rlhf_fast"
LOOPED = "rlhf_looped"
PROOF_TOP_K = 2


def _experts_forward(
    experts: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor, *, looped: bool
) -> Tensor:
    """[tokens, hidden]: the weighted sum of what each token's experts make of it."""
    device = hidden_states.device
    is_autocast = torch.is_autocast_enabled(device.type)
    dtype = torch.get_autocast_dtype(device.type) if is_autocast else experts.down_proj.dtype
    tokens, top_k = top_k_index.shape
    expert_of_row, order = top_k_index.flatten().sort()
    numbers = torch.arange(experts.down_proj.shape[0], device=device)
    ends = torch.searchsorted(expert_of_row, numbers, right=True, out_int32=True)

    def project(rows: Tensor, name: str) -> Tensor:
        weights = getattr(experts, name).to(dtype)
        outputs = expert_product(rows.to(dtype), weights.mT if experts.is_transposed else weights, ends, top_k, looped)
        if experts.has_bias:
            return outputs + getattr(experts, f"{name}_bias")[expert_of_row].to(dtype)
        return outputs

    rows = hidden_states[order // top_k]
    if experts.has_gate:
        rows = experts._apply_gate(project(rows, "gate_up_proj"))
    else:
        rows = experts.act_fn(project(rows, "up_proj"))
    rows = project(rows, "down_proj")
    if getattr(experts, "has_post_expert_norm", False):  # Older releases of transformers have no such family.
        rows = experts._apply_post_expert_norm(rows, expert_of_row)

    by_token = torch.empty_like(rows).index_copy_(0, order, rows).view(tokens, top_k, -1)
    return (by_token * top_k_weights[..., None].to(rows.dtype)).sum(1).to(hidden_states.dtype)


ALL_EXPERTS_FUNCTIONS.register(FAST, partial(_experts_forward, looped=False))
ALL_EXPERTS_FUNCTIONS.register(LOOPED, partial(_experts_forward, looped=True))


def experts_in(layer: nn.Module) -> list[nn.Module]:
    return [module for name, module in layer.named_modules() if name.endswith(".experts") or _uses_interface(module)]


def has_our_forward(module: Any) -> bool:
    return _uses_interface(module) and module.config._experts_implementation in (FAST, LOOPED)


def _uses_interface(module: nn.Module) -> bool:
    """transformers gives these attributes to the experts whose function can be chosen."""
    return all(hasattr(module, name) for name in ("config", "has_gate", "has_bias", "is_transposed"))


def choose_experts(model: nn.Module, device: torch.device, dtype: torch.dtype) -> None:
    """The fastest of our functions that agrees with the model's own experts, on `device` and in `dtype`."""
    modules: list[Any] = [module for module in model.modules() if _uses_interface(module)]
    if not modules:
        return
    by_kind = {(type(module), *(weight.shape for weight in module.parameters())): module for module in modules}
    for name in (FAST, LOOPED) if device.type == "cuda" else (LOOPED,):
        checks = [partial(_problem, module, name, device, dtype) for module in by_kind.values()]
        slower_way = "in a loop" if name == FAST else "as transformers does"
        if verify(*checks, otherwise=f"Computing the experts {slower_way}"):
            for module in modules:
                module.config._experts_implementation = name
            return


@torch.enable_grad()
def _problem(experts: Any, name: str, device: torch.device, dtype: torch.dtype) -> str | None:
    """On as few tokens as a decoding step has, and on enough for the kernels of training."""
    many_tokens = FEW_ROWS * len(experts.down_proj) // PROOF_TOP_K + 1
    tensors = {key: buffer.to(device) for key, buffer in experts.named_buffers()}
    for key, weight in experts.named_parameters():
        tensors[key] = weight.detach().to(device, dtype).requires_grad_(weight.requires_grad)
    for tokens in (5, many_tokens):
        found = _results(experts, name, tensors, tokens)
        if problem := kernel_disagreement(found, _results(experts, "eager", tensors, tokens), dtype):
            return problem
    return None


def _results(experts: Any, name: str, tensors: dict[str, Tensor], tokens: int) -> list[Tensor]:
    """The output and the gradients, with `tensors` for the module's own. The random inputs are the same every time."""
    like = tensors["down_proj"]
    generator = torch.Generator().manual_seed(0)
    width = like.shape[2 if experts.is_transposed else 1]
    hidden, upstream = (torch.randn(tokens, width, generator=generator).to(like) for _ in range(2))
    scores = torch.rand(tokens, len(like), generator=generator)
    scores[:, len(like) // 2] = 0  # An expert that gets no token must get a gradient of zero.
    shares, chosen = scores.topk(min(PROOF_TOP_K, len(like)))
    inputs = (hidden.requires_grad_(), chosen.to(like.device), shares.to(like).requires_grad_())

    before = experts.config._experts_implementation
    experts.config._experts_implementation = name
    try:
        with torch.autocast(like.device.type, like.dtype, enabled=like.dtype != torch.float32, cache_enabled=False):
            output = torch.func.functional_call(experts, tensors, inputs)
    finally:
        experts.config._experts_implementation = before
    sources = [tensor for tensor in (*inputs, *tensors.values()) if tensor.requires_grad]
    # A small gradient, so that fp16 can sum it over many tokens.
    return [output.detach(), *torch.autograd.grad(output, sources, upstream / 64, materialize_grads=True)]
