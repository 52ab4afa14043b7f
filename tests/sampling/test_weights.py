import copy

import pytest
import torch
from torch import nn

from rlhf.config.schema.model import LoraConfig
from rlhf.kernels.decoding import torch_kernels
from rlhf.models.peft.lora import add_lora
from rlhf.sampling.engine.fused.decoder_layer import FusedLayer
from rlhf.sampling.weights import SamplerWeights
from tests.models.packed.test_fast_path import build, perturbed
from tests.sampling.helpers import RELATED, assert_as_if_alone, engine_for, generate, slow
from tests.support import oracle
from tests.support.tiny import tiny_model

EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}


def fused(weights):
    return [isinstance(layer, FusedLayer) for layer in weights.policy.model.base_model.layers]


@pytest.mark.parametrize(
    ("model_type", "settings", "is_fused"),
    [
        ("llama", {"attention_bias": True, "mlp_bias": True}, True),
        slow("llama", {"hidden_act": "relu"}, True),
        slow("gemma", {}, True),
        ("gemma3_text", {}, True),
        ("phi3", {"partial_rotary_factor": 0.5}, True),
        slow("smollm3", {"no_rope_layers": [1, 0]}, True),
        ("qwen3_moe", EXPERTS, True),
        ("granite", {"residual_multiplier": 0.99}, False),
        ("helium", {}, False),  # It rotates neighbouring values.
        slow("hunyuan_v1_dense", {}, False),  # Its heads' norms come after the rotation.
        slow("olmo2", {}, False),
    ],
)
def test_a_layer_is_fused_only_if_that_gives_the_same_numbers(model_type, settings, is_fused):
    model = tiny_model(model_type, **settings)  # Its norms start at 1, which must not hide where they apply.
    engine = engine_for(model)
    assert fused(engine.weights) == [is_fused] * 2
    trained = perturbed(tiny_model(model_type, **settings))
    model.load_state_dict(trained.state_dict())
    assert_as_if_alone(generate(engine, RELATED[:2]), trained)


def test_a_clamp_that_small_inputs_never_reach_is_found():
    model = build("llama")
    model.model.layers[1].self_attn.register_forward_hook(lambda _, __, output: (output[0].clamp(-100, 100), None))
    assert fused(engine_for(model).weights) == [True, False]


@pytest.mark.parametrize("is_fused", [True, False])
@pytest.mark.parametrize(
    ("model_type", "targets"), [("qwen2", None), slow("qwen2", ["v_proj", "o_proj"]), ("gpt2", None)]
)
def test_lora_counts_at_its_present_weights_and_the_model_is_left_as_it_was(model_type, targets, is_fused):
    model = build(model_type)
    add_lora(model, LoraConfig(rank=2, alpha=3, targets=targets), seed=0)
    engine = engine_for(model, fused=is_fused)
    generate(engine, [[1]])
    for name, weight in model.named_parameters():
        if "lora_B" in name:
            nn.init.normal_(weight, std=0.3)
    before = copy.deepcopy(model.state_dict())
    results = generate(engine, RELATED[:2])
    assert any("lora" in name for name, _ in engine.weights.policy.named_modules()) != is_fused
    torch.testing.assert_close(model.state_dict(), before, atol=0, rtol=0)

    plain = build(model_type)
    add_lora(plain, LoraConfig(rank=2, alpha=3, targets=targets), seed=0)
    plain.load_state_dict(before)
    assert_as_if_alone(results, plain)


def matrix(layer):
    return layer.packed.unpacked() if layer.weight.is_meta else layer.weight


@pytest.mark.parametrize("kernels", [None, torch_kernels()])
def test_a_bf16_copy_follows_the_trained_weights(kernels):
    policy, runtime = oracle.prepared_policy(build("llama", tie_word_embeddings=True), precision="bf16")
    weights = SamplerWeights(policy, runtime, kernels)
    weights.load()
    with torch.no_grad():
        for weight in policy.parameters():
            weight += 1
    weights.load()
    own, trained = weights.policy.model, policy.model
    down = own.model.layers[0].down if kernels else own.model.layers[0].mlp.down_proj
    assert torch.equal(matrix(down), trained.model.layers[0].mlp.down_proj.weight.bfloat16())
    assert torch.equal(matrix(own.lm_head), trained.lm_head.weight.bfloat16())
    assert torch.equal(own.model.embed_tokens.weight, trained.lm_head.weight.bfloat16())
    assert own.lm_head.weight.is_meta or own.lm_head.weight is own.model.embed_tokens.weight
    assert own.model.rotary_emb.inv_freq.dtype == torch.float32
