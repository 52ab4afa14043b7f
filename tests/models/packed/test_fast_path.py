import copy
import random

import pytest
import torch
import transformers

from rlhf.errors import UserError
from rlhf.models import lm_head
from rlhf.models.compiling import compile_layers
from rlhf.models.layers import checkpoint_layers
from rlhf.models.lm_head import TokenLoss
from rlhf.models.packed import attention
from rlhf.models.packed.attention import causal_attention, portable_attention
from rlhf.models.packed.batching import Example
from rlhf.models.packed.layout import Layout
from rlhf.models.placement import prepare_model
from rlhf.models.value_model import ValueModel
from rlhf.types import ModelInput
from tests.support import oracle
from tests.support.tiny import tiny_model

MIXED_LAYERS = {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 6}
FAST = {
    "llama": {},
    "qwen2": {"use_sliding_window": True, **MIXED_LAYERS},
    "qwen3": {},
    "mistral": {"sliding_window": 30},  # Longer than the probe, shorter than these sequences.
    "gemma2": {
        "attn_logit_softcapping": 1.5,
        "final_logit_softcapping": 2.0,
        "query_pre_attn_scalar": 4,
        **MIXED_LAYERS,
    },
    "gemma3_text": MIXED_LAYERS,
    "granite": {"logits_scaling": 3.0, "attention_multiplier": 0.3, "residual_multiplier": 0.7},
    "gpt2": {"resid_pdrop": 0.5, "attn_pdrop": 0.5},
    "cohere": {"logit_scale": 0.25},
    "phi": {},  # Its head has a bias.
    "gemma4_text": {"global_head_dim": 16, "hidden_size_per_layer_input": 0, **MIXED_LAYERS},  # Two widths of head.
}
RECURRENT_FIRST = {"layer_types": ["linear_attention", "full_attention"]}
DELTA_RULE = {
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 6,
    "linear_value_head_dim": 10,
    **RECURRENT_FIRST,
}
MAMBA = {"mamba_n_heads": 8, "mamba_d_head": 8, "mamba_n_groups": 2, "mamba_d_state": 6, "mamba_chunk_size": 16}
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 8, "shared_expert_intermediate_size": 8}
HYBRIDS = {
    "qwen3_5_text": DELTA_RULE,
    "qwen3_next": DELTA_RULE | EXPERTS,
    "lfm2": {"layer_types": ["conv", "full_attention"], "conv_bias": True},
    "granitemoehybrid": MAMBA | RECURRENT_FIRST | {"num_local_experts": 0, "shared_intermediate_size": 48},
    "falcon_h1": MAMBA | {"mamba_d_ssm": 64, "lm_head_multiplier": 0.7, "ssm_multipliers": [0.9, 0.8, 0.7, 1.1, 1.2]},
    "nemotron_h": {
        "layers_block_type": ["linear_attention", "mlp", "full_attention"],
        "num_hidden_layers": 3,
        "mamba_num_heads": 8,
        "mamba_head_dim": 8,
        "n_groups": 2,
        "ssm_state_size": 6,
        "chunk_size": 16,
    },
}
FAST |= HYBRIDS
PLAIN = {"jamba": {"attn_layer_period": 2, "attn_layer_offset": 1, "num_experts": 1}, "bloom": {}}


def sequences():
    rng = random.Random(0)

    def tokens(count):
        return [rng.randrange(256) for _ in range(count)]

    start = tokens(24)
    prompts = [start + tokens(9), tokens(1), start + tokens(2), tokens(7)]
    return [(prompt, tokens(length)) for length in (1, 12, 5) for prompt in prompts]


def build(model_type, **settings):
    return perturbed(tiny_model(model_type, **((FAST | PLAIN)[model_type] | settings)))


def perturbed(model):
    for name, weight in model.named_parameters():  # As they start, zeros and ones would hide a fault.
        if name.endswith("bias") or "norm" in name:
            weight.data += 0.2 * torch.randn_like(weight)
        if name.endswith("A_log"):  # A state that is soon forgotten would too.
            weight.data -= 4
    return model


def assert_matches_plain_pass(policy, plain, temperature=1.0, per_token=True):
    pairs = sequences()
    distribution = torch.cat([oracle.distributions(plain, *pair, temperature) for pair in pairs])
    expected = distribution[range(len(distribution)), [token for _, completion in pairs for token in completion]]
    weights = torch.randn(len(expected), generator=torch.Generator().manual_seed(0))

    def loss(logprobs, entropy, span):
        coupling = 0 if per_token else logprobs.mean().square()
        return (weights[span] * (logprobs + logprobs.exp()) + 0.3 * entropy).sum() + coupling

    expected_loss = loss(expected, -(distribution.exp() * distribution).sum(-1), slice(None))
    (2 * expected_loss).backward()
    examples = [Example.predicting(ModelInput(pair[0]), pair[1]) for pair in pairs]
    found_loss, found = policy(examples, TokenLoss(loss, needs_entropy=True, per_token=per_token))
    (2 * found_loss).backward()

    torch.testing.assert_close(found, expected.detach(), atol=1e-4, rtol=0)
    torch.testing.assert_close(policy(examples), expected.detach(), atol=1e-4, rtol=0)
    torch.testing.assert_close(found_loss, expected_loss, atol=1e-3, rtol=1e-5)
    gradients = [[weight.grad for weight in model.parameters()] for model in (policy, plain)]
    assert oracle.relative_error(*gradients) < 1e-5


@pytest.mark.parametrize("model_type", FAST)
def test_the_fast_path_gives_a_plain_pass_s_logprobs_and_gradients(model_type, monkeypatch):
    monkeypatch.setattr(lm_head, "CPU_CHUNK_LOGITS", 261 * 7)
    plain = build(model_type)
    policy, _ = oracle.prepared_policy(copy.deepcopy(plain).train(), temperature=0.5)
    assert policy.attention_kernel is attention.cpu_flash_attention and policy.chunked_head
    assert_matches_plain_pass(policy, plain, temperature=0.5)


@pytest.mark.parametrize("model_type", PLAIN)
def test_a_model_that_mixes_tokens_elsewhere_takes_the_plain_path_and_says_so(model_type, caplog):
    policy, _ = oracle.prepared_policy(build(model_type))
    assert not policy.uses_packing and "plain path" in caplog.text
    assert_matches_plain_pass(policy, build(model_type))


@pytest.mark.parametrize(
    "variant", ["plain", "portable", "checkpointed", "MLPs checkpointed", "two passes", "compiled"]
)
def test_every_variant_gives_the_same(variant):
    policy, _ = oracle.prepared_policy(build("llama"), fast_path=variant != "plain")
    if variant == "portable":
        policy.use_attention(portable_attention)
    if variant == "checkpointed":
        checkpoint_layers(policy.layers())
    if variant == "MLPs checkpointed":
        assert len(policy.mlps()) == 2
        checkpoint_layers(policy.mlps())
    if variant == "compiled":
        compile_layers(policy)
    with torch.compiler.set_stance("default", force_backend="eager"):
        assert_matches_plain_pass(policy, build("llama"), per_token=variant != "two passes")


@pytest.mark.parametrize(
    "wrap", [lambda policy: checkpoint_layers(policy.layers()), pytest.param(compile_layers, marks=pytest.mark.slow)]
)
def test_a_hybrid_s_layers_can_be_repeated_and_compiled(wrap, caplog):
    policy, _ = oracle.prepared_policy(build("qwen3_5_text"))
    wrap(policy)
    with torch.compiler.set_stance("default", force_backend="eager"):
        assert_matches_plain_pass(policy, build("qwen3_5_text"))
    assert "Going on without" not in caplog.text


def test_a_scan_that_we_do_not_know_is_found_even_if_it_leaks_nothing_yet(caplog):
    model = build("jamba")
    model.model.layers[0].mamba.out_proj.weight.data.zero_()
    assert not oracle.prepared_policy(model)[0].uses_packing and "cannot be packed" in caplog.text


def test_an_unknown_logit_transform_is_found(caplog):
    class Doubled(transformers.LlamaForCausalLM):
        def forward(self, *args, **kwargs):
            output = super().forward(*args, **kwargs)
            output.logits = output.logits * 2
            return output

    plain = Doubled(build("llama").config).eval()
    policy, _ = oracle.prepared_policy(copy.deepcopy(plain))
    assert not policy.chunked_head and "its logits" in caplog.text
    assert_matches_plain_pass(policy, plain)


def test_what_starts_at_length_is_found_without_a_probe(caplog):
    rope = {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}
    assert oracle.prepared_policy(build("llama", rope_parameters=rope), max_length=256)[0].uses_packing
    assert not oracle.prepared_policy(build("llama", rope_parameters=rope), max_length=257)[0].uses_packing
    assert not oracle.prepared_policy(build("llama", sliding_window=100))[0].uses_packing
    assert "rotary scaling" in caplog.text and "sliding window" in caplog.text


def test_a_small_fault_is_found_in_a_bf16_model_too(monkeypatch):
    model = build("llama").bfloat16()
    before = copy.deepcopy(model.state_dict())
    assert oracle.prepared_policy(model, precision="bf16")[0].uses_packing
    torch.testing.assert_close(model.state_dict(), before, atol=0, rtol=0)

    def slightly_off(layout, call):
        return portable_attention(layout, call._replace(scale=call.scale * 1.02))

    monkeypatch.setattr("rlhf.models.packed.fast_path.portable_attention", slightly_off)
    policy, runtime = oracle.prepared_policy(build("llama").bfloat16(), precision="bf16")
    scorer = ValueModel(tiny_model(auto_class=transformers.AutoModelForSequenceClassification, num_labels=1).bfloat16())
    prepare_model(scorer, runtime, 256)
    assert not policy.uses_packing and not scorer.uses_packing


@pytest.mark.parametrize("fast_path", [True, False])
def test_a_model_whose_tokens_see_later_ones_is_refused(fast_path):
    with pytest.raises(UserError, match=r"BertLMHeadModel .* see later ones"):
        oracle.prepared_policy(tiny_model("bert"), fast_path=fast_path)


def test_attention_sinks_take_the_plain_path(caplog):
    assert not oracle.prepared_policy(tiny_model("gpt_oss", num_local_experts=2, num_experts_per_tok=1))[0].uses_packing
    assert "sinks" in caplog.text


def test_a_kernel_that_disagrees_is_not_used(monkeypatch, caplog):
    monkeypatch.setattr(attention, "cpu_flash_attention", lambda layout, call: causal_attention(call))
    policy, _ = oracle.prepared_policy(build("llama"))
    assert policy.attention_kernel is portable_attention and "differs from the portable one" in caplog.text


def test_a_kernel_must_prove_itself_on_every_shape_of_layer(monkeypatch):
    flash = attention.cpu_flash_attention

    def narrow_heads_only(layout, call):
        assert call.key.shape[-1] <= 8
        return flash(layout, call)

    monkeypatch.setattr(attention, "cpu_flash_attention", narrow_heads_only)
    assert oracle.prepared_policy(build("llama"))[0].attention_kernel is narrow_heads_only
    assert oracle.prepared_policy(build("gemma4_text"))[0].attention_kernel is portable_attention


def test_the_head_s_small_gradients_survive_fp16():
    gradients = []
    for precision in ("fp16", "fp32"):
        policy, _ = oracle.prepared_policy(build("phi"), precision=precision)
        objective = TokenLoss(lambda logprobs, *_: 1e-8 * logprobs.sum())
        (
            policy([Example.predicting(ModelInput(pair[0]), pair[1]) for pair in sequences()], objective)[0] * 1e8
        ).backward()
        gradients.append([weight.grad for weight in policy.parameters()])
    assert oracle.relative_error(*gradients) < 1e-2


def test_no_tensor_holds_tokens_times_vocabulary(monkeypatch):
    vocabulary, tokens = 4000, 200
    monkeypatch.setattr(lm_head, "CPU_CHUNK_LOGITS", vocabulary * 10)
    policy, _ = oracle.prepared_policy(build("llama", vocab_size=vocabulary))
    sizes = []

    class Sizes(torch.utils._python_dispatch.TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
            result = operator(*args, **(kwargs or {}))
            sizes.append(result.numel() if isinstance(result, torch.Tensor) else 0)
            return result

    with Sizes():
        objective = TokenLoss(lambda logprobs, *_: logprobs.sum())
        policy([Example.predicting(ModelInput([1]), [2] * tokens)], objective)[0].backward()
    assert max(sizes) == policy.model.lm_head.weight.numel() < vocabulary * tokens / 5


@pytest.mark.parametrize("fast_path", [True, False])
def test_a_value_is_read_at_the_position_before_its_token(fast_path):
    plain = tiny_model(auto_class=transformers.AutoModelForSequenceClassification, num_labels=1)
    critic = ValueModel(copy.deepcopy(plain))
    prepare_model(critic, oracle.prepared_policy(build("llama"), fast_path=False)[1], 256, fast_path=fast_path)
    pairs = sequences()[4:8]
    expected = [
        plain(torch.tensor([prompt + completion[:written]])).logits[0]
        for prompt, completion in pairs
        for written in range(len(completion))
    ]
    assert critic.uses_packing == fast_path
    torch.testing.assert_close(
        critic([Example.predicting(ModelInput(pair[0]), pair[1]) for pair in pairs]),
        torch.stack(expected),
        atol=1e-4,
        rtol=0,
    )


def test_a_layout_of_one_token_runs():
    policy, _ = oracle.prepared_policy(build("llama"))
    example = Example.predicting(ModelInput([3]), [4])
    assert len(Layout([example], policy.device).ids) == 1
    torch.testing.assert_close(policy([example]), oracle.logprobs(build("llama"), [3], [4]).detach())
