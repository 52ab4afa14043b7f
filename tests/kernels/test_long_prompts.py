"""Attention over a long prompt holds no mask of its square."""

import pytest
import torch

from rlhf.kernels.paged_attention import BLOCK_SIZE, KVCache, PagedAttention
from rlhf.kernels.types import AttentionCall, AttentionShape
from rlhf.models.packed.attention import causal_attention
from rlhf.sampling.engine.attention_plan import prefill_plan
from rlhf.sampling.engine.scheduler import Prefill

TOKENS = 512
pytestmark = pytest.mark.parametrize(("window", "softcap"), [(None, None), (40, None), (100, 2.0)])


def random_call(window, softcap, queries=TOKENS):
    torch.manual_seed(0)
    query, key, value = torch.randn(2, queries, 4), torch.randn(1, TOKENS, 4), torch.randn(1, TOKENS, 4)
    return AttentionCall(0, query, key, value, 0.5, window, softcap)


def test_a_long_prefill_keeps_no_mask_between_layers(window, softcap, monkeypatch):
    monkeypatch.setattr("rlhf.kernels.paged_attention.MOST_KEPT_PAIRS", 32 * TOKENS)
    call = random_call(window, softcap)
    cache = KVCache({0: AttentionShape.of(call)}, torch.float32, torch.device("cpu"))
    cache.resize(TOKENS // BLOCK_SIZE)
    attention = PagedAttention(cache)
    attention.load(prefill_plan([Prefill([0] * TOKENS, 0, list(range(TOKENS // BLOCK_SIZE)))], span_rows=64))
    torch.testing.assert_close(attention.at(torch.arange(TOKENS))(call), causal_attention(call))
    assert not any(batch._biases for batch in attention._batches)


@pytest.mark.parametrize("queries", [TOKENS, 300])
def test_the_portable_attention_keeps_none_for_the_backward_pass(window, softcap, queries, monkeypatch):
    def outputs_and_largest_kept():
        call, sizes = random_call(window, softcap, queries), []
        inputs = [tensor.requires_grad_() for tensor in (call.query, call.key, call.value)]
        with torch.autograd.graph.saved_tensors_hooks(
            lambda kept: sizes.append(kept.numel()) or kept, lambda kept: kept
        ):
            output = causal_attention(call)
        return [output, *torch.autograd.grad(output.square().sum(), inputs)], max(sizes, default=0)

    whole, kept_whole = outputs_and_largest_kept()
    monkeypatch.setattr("rlhf.models.packed.attention.MOST_MASKED_PAIRS", 70 * TOKENS)
    in_blocks, kept = outputs_and_largest_kept()
    torch.testing.assert_close(in_blocks, whole, atol=1e-4, rtol=1e-4)
    assert kept <= 8 * TOKENS < queries * TOKENS <= kept_whole


def test_a_compiled_layer_s_operator_goes_in_blocks_too(window, softcap, monkeypatch):
    call = random_call(window, softcap)
    inputs = [tensor.requires_grad_() for tensor in (call.query, call.key, call.value)]
    expected = torch.autograd.grad(causal_attention(call).square().sum(), inputs)
    monkeypatch.setattr("rlhf.models.packed.attention.MOST_MASKED_PAIRS", 70 * TOKENS)
    output = torch.ops.rlhf.portable_attention(torch.tensor([TOKENS, -1]), inputs, call.scale, window, softcap)
    torch.testing.assert_close(torch.autograd.grad(output.square().sum(), inputs), expected, atol=1e-4, rtol=1e-4)
