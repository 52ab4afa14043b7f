"""Our function for a mixture's experts and its kernels, against loops. tests/gpu/test_experts.py has whole models."""

import copy
from itertools import accumulate

import pytest
import torch
from transformers.integrations.moe import use_experts_implementation

from rlhf.kernels.experts import DECODING_TOKENS, FEW_ROWS
from rlhf.models import experts as our_experts
from rlhf.models.experts import LOOPED, choose_experts, experts_in, has_our_forward
from rlhf.sampling.engine.cuda_graphs import BATCH_SIZES
from tests.support import oracle
from tests.support.tiny import tiny_model

CPU = torch.device("cpu")
SHARED = {"num_experts_per_tok": 2, "moe_intermediate_size": 16}
FAMILIES = {
    "qwen3_moe": {"num_experts": 4, **SHARED},
    "gpt_oss": {"num_local_experts": 4, "num_experts_per_tok": 2},  # Transposed, interleaved, clamped, with biases.
    "nemotron_h": {"layers_block_type": ["moe", "full_attention"], "n_routed_experts": 4, **SHARED},  # No gate.
}


def mixture(family="qwen3_moe", **settings):
    model = tiny_model(family, **FAMILIES[family] | settings)
    for name, weight in model.named_parameters():
        if name.endswith("proj_bias"):
            weight.data.normal_()
    return model


def logits_and_gradients(model):
    logits = model(torch.arange(40)[None], use_cache=False).logits
    return [logits, *torch.autograd.grad(logits.square().mean(), list(model.parameters()), materialize_grads=True)]


@pytest.mark.parametrize("family", FAMILIES)
def test_each_kind_of_experts_gives_its_own_loop_s_outputs_and_gradients(family):
    model = mixture(family)
    plain = copy.deepcopy(model)
    plain.set_experts_implementation("eager")
    choose_experts(model, CPU, torch.float32)
    assert has_our_forward(experts_in(model)[0]) and not has_our_forward(experts_in(plain)[0])
    torch.testing.assert_close(logits_and_gradients(model), logits_and_gradients(plain), atol=1e-4, rtol=1e-4)


def test_float32_on_a_cpu_keeps_transformers_own_function():
    assert not has_our_forward(experts_in(oracle.prepared_policy(mixture())[0])[0])
    assert has_our_forward(experts_in(oracle.prepared_policy(mixture(), precision="bf16")[0])[0])


def test_experts_that_do_more_than_the_interface_says_keep_their_function(caplog):
    model = mixture()
    experts = experts_in(model)[0]
    plain_forward = type(experts).forward.__wrapped__

    @use_experts_implementation
    class Doubled(torch.nn.Module):
        def forward(self, *inputs):
            return 2 * plain_forward(self, *inputs)

    experts.__class__ = Doubled
    choose_experts(model, CPU, torch.bfloat16)
    assert not has_our_forward(experts) and "as transformers does" in caplog.text


def test_a_lost_gradient_of_the_weights_fails_the_proof(monkeypatch):
    product = our_experts.expert_product
    monkeypatch.setattr(our_experts, "expert_product", lambda rows, weights, *rest: product(rows, weights.data, *rest))
    model = mixture()
    choose_experts(model, CPU, torch.bfloat16)
    assert model.config._experts_implementation != LOOPED


def test_every_captured_batch_counts_as_decoding():
    assert max(BATCH_SIZES) <= DECODING_TOKENS


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
@pytest.mark.parametrize("counts", [[0, 1, 0, 33, 0], [32, 0, 64], [FEW_ROWS * 3, 0, 129], [7]], ids=str)
def test_triton_s_products_with_empty_full_and_ragged_tiles(counts, dtype):
    kernels = pytest.importorskip("rlhf.kernels.triton.experts")
    torch.manual_seed(0)
    ends = torch.tensor(list(accumulate(counts)), dtype=torch.int32)
    inputs, upstream = (torch.randn(sum(counts), width).to(dtype) for width in (36, 70))
    weights = torch.randn(len(counts), 70, 36).to(dtype)
    weights[torch.tensor(counts) == 0] = torch.nan
    of_row = weights.float().repeat_interleave(torch.tensor(counts), dim=0)
    pairs = zip(upstream.float().split(counts), inputs.float().split(counts), strict=True)
    expected = [
        torch.einsum("ri,roi->ro", inputs.float(), of_row),
        torch.einsum("ro,roi->ri", upstream.float(), of_row),
        torch.stack([left.T @ right for left, right in pairs]),
    ]
    found = [
        kernels.product(inputs, weights, ends),
        kernels.product(upstream, weights.mT, ends),
        kernels.weight_gradient(upstream, inputs, ends),
    ]
    tolerance = 1e-4 if dtype == torch.float32 else 2e-3
    torch.testing.assert_close([one.float() for one in found], expected, atol=tolerance, rtol=tolerance)
