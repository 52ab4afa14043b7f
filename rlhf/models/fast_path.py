"""Decides at load whether a model may take the fast path. Its failures are silent, so it has to prove itself."""

import logging
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from rlhf.kernels.types import AttentionCall
from rlhf.models.attention import portable_attention
from rlhf.models.backbone import Backbone
from rlhf.models.flash_attention import choose_attention_kernel
from rlhf.models.layout import Layout
from rlhf.models.packing import MIN_SHARED_TOKENS, Example
from rlhf.models.policy import Policy
from rlhf.models.proofs import disagreement, find_problem

logger = logging.getLogger(__name__)


def probe_prompts(model: Any) -> list[list[int]]:
    """Two prompts with a shared start, and an unrelated one."""
    tokens = _random_tokens(model, MIN_SHARED_TOKENS + 8, seed=0)
    return [tokens[:-5], tokens[:MIN_SHARED_TOKENS] + tokens[-5:-3], tokens[-3:]]


def _random_tokens(model: Any, count: int, seed: int) -> list[int]:
    vocabulary = min(model.get_input_embeddings().num_embeddings, 5000)
    return torch.randint(vocabulary, (count,), generator=torch.Generator().manual_seed(seed)).tolist()


@contextmanager
def in_float32(backbone: Backbone) -> Iterator[None]:
    """16-bit rounding would hide a real fault. Layers are widened one at a time, which loses nothing and fits."""
    dtypes = {weight: weight.dtype for weight in backbone.parameters()}
    narrow = {weight for weight, dtype in dtypes.items() if dtype in (torch.bfloat16, torch.float16)}

    def cast(weights: set[nn.Parameter], dtype: torch.dtype | None, *_: object) -> None:
        for weight in weights:
            weight.data = weight.data.to(dtype or dtypes[weight])

    with ExitStack() as stack:
        for layer in backbone.layers():
            own = narrow & set(layer.parameters())
            narrow = narrow - own
            stack.enter_context(layer.register_forward_pre_hook(partial(cast, own, torch.float32)))
            stack.enter_context(layer.register_forward_hook(partial(cast, own, None), always_call=True))
        cast(narrow, torch.float32)
        stack.callback(cast, narrow, None)
        yield


@torch.no_grad()
def choose_path(backbone: Backbone, max_length: int, device: torch.device, dtype: torch.dtype) -> None:
    """Turns on the chunked head and packing, as far as each matches the plain path on a small group.

    The model runs where it stands, under `in_float32`. `device` and `dtype` are where it is going to run.
    """
    model = backbone.model
    prompts = probe_prompts(model)
    examples = [
        Example.predicting(prompts[prompt], _random_tokens(model, length, seed=length))
        for prompt, length in ((0, 4), (0, 2), (1, 3), (2, 5))
    ]
    calls: dict[int, AttentionCall] = {}

    def watched(layout: Layout, call: AttentionCall) -> Tensor:
        shapes = {name: getattr(call, name).to("meta") for name in ("query", "key", "value")}
        calls[call.layer] = call._replace(**shapes)
        return portable_attention(layout, call)

    def output() -> Tensor:
        if isinstance(backbone, Policy):
            return backbone(examples)
        return nn.functional.normalize(
            backbone.hidden_states(examples).float(), dim=-1
        )  # A new head would hide any error.

    def compare() -> str | None:
        return disagreement(output(), expected, exact=True)

    expected = output()
    if isinstance(backbone, Policy):
        backbone.chunked_head = True
        if problem := find_problem(compare):
            backbone.chunked_head = False
            return _say_plain(model, f"its logits are not a linear layer's, scaled or capped ({problem})")

    backbone.use_attention(watched)
    if (
        problem := _structural_problem(model, max_length)
        or find_problem(compare)
        or _hook_problem(model, calls, max_length)
    ):
        backbone.use_attention(None)
        return _say_plain(model, problem)
    backbone.attention_calls = list(calls.values())
    backbone.use_attention(
        choose_attention_kernel(Layout(examples, device), backbone.distinct_attention_calls(), dtype)
    )


def _say_plain(model: Any, reason: str) -> None:
    logger.warning("%s takes the plain path, which is the same maths but slower: %s.", type(model).__name__, reason)


def _structural_problem(model: Any, max_length: int) -> str | None:
    """What a short probe cannot see, or might miss in low precision."""
    config = model.config.get_text_config()
    if others := set(getattr(config, "layer_types", None) or ()) - {"full_attention", "sliding_attention"}:
        return f"it has {', '.join(sorted(others))} layers"
    if any(isinstance(module, nn.Conv1d) for module in model.modules()):
        return "it has convolution layers"
    if (limit := max_packable_length(model.config) or max_length) < max_length:
        return (
            f"its attention or rotary scaling changes past {limit} tokens (a lower data.max_prompt_tokens avoids that)"
        )
    return None


def max_packable_length(model_config: Any) -> int | None:
    """The length past which attention is chunked or sparse, or rotary scaling depends on the sequence."""
    config = model_config.get_text_config()
    limits = [getattr(config, key, None) for key in ("attention_chunk_size", "index_topk", "keep_window_size")]
    rope = getattr(config, "rope_parameters", None) or {}
    for settings in (rope, *(value for value in rope.values() if isinstance(value, dict))):
        kind = settings.get("rope_type", "")
        if "dynamic" in kind or kind == "longrope" or settings.get("llama_4_scaling_beta"):
            limits.append(settings.get("original_max_position_embeddings") or config.max_position_embeddings)
    return min(filter(None, limits), default=None)


def _hook_problem(model: Any, calls: dict[int, AttentionCall], max_length: int) -> str | None:
    config = model.config.get_text_config()
    if len(calls) != config.num_hidden_layers:
        return "not all of its layers use transformers' attention interface"
    window = getattr(config, "sliding_window", None)
    kinds = getattr(config, "layer_types", None) or ["sliding_attention"] * len(calls)
    for kind, call in zip(kinds, calls.values(), strict=True):
        expected = window if kind == "sliding_attention" else None
        if min(expected or max_length, max_length) != min(call.window or max_length, max_length):
            return "it does not tell the attention function its sliding window"
    return None
