import copy
from contextlib import nullcontext

import pytest
import torch
from torch._dynamo.backends.common import aot_autograd
from torch._functorch.aot_autograd import make_boxed_func
from torch.nn.utils.stateless import _reparametrize_module

from rlhf.config.schema.model import LoraConfig
from rlhf.errors import UserError
from rlhf.models import compiling
from rlhf.models.compiling import compile_layers, compiled_graphs
from rlhf.models.layers import checkpoint_layers
from rlhf.models.packed import attention
from rlhf.models.packed.attention import portable_attention
from rlhf.models.packed.batching import Example
from rlhf.models.peft.lora import add_lora, lora_layers, lora_scale, without_lora
from rlhf.models.verify import relative_error
from rlhf.types import ModelInput
from tests.models.packed.test_fast_path import assert_matches_plain_pass, build, sequences
from tests.support import oracle

EXAMPLES = [Example.predicting(ModelInput(pair[0]), pair[1]) for pair in sequences()]


@pytest.fixture(autouse=True)
def fresh_compiler(monkeypatch):
    monkeypatch.setattr(compiling, "_failed", {})
    torch.compiler.reset()
    yield
    torch.compiler.reset()
    assert not torch.is_autocast_enabled("cpu")


def as_traced(graph, _inputs):
    return make_boxed_func(graph.forward)


def zeroing(graph, _inputs):
    return make_boxed_func(lambda *args: [one * 0 if torch.is_tensor(one) else one for one in graph(*args)])


def compiling_with(forward=as_traced, backward=as_traced):
    return torch.compiler.set_stance("default", force_backend=aot_autograd(fw_compiler=forward, bw_compiler=backward))


def compiled_policy(model, **compute):
    """With the portable attention, which leaves a layer in one piece."""
    policy, _ = oracle.prepared_policy(model, **compute)
    policy.use_attention(portable_attention)
    compile_layers(policy)
    return policy


def compiling_to(monkeypatch, change):
    """The "compiled" layer is `change(layer, forward)`."""
    monkeypatch.setattr(torch, "compile", lambda forward, **_: change(forward.__self__, forward))


@pytest.mark.slow
def test_compiled_layers_prove_themselves_under_activation_checkpointing(caplog):
    policy, _ = oracle.prepared_policy(build("llama"))
    compile_layers(policy)
    checkpoint_layers(policy.layers())
    with compiling_with():
        assert_matches_plain_pass(policy, build("llama"))
    assert policy.is_compiled and "without compiled layers" not in caplog.text


@pytest.mark.slow
def test_a_compiler_that_loses_the_gradient_is_not_used_by_any_model(caplog):
    policy, other = compiled_policy(build("llama")), compiled_policy(build("llama"))
    with compiling_with(backward=zeroing):
        assert_matches_plain_pass(policy, build("llama"))
        assert not policy.is_compiled and caplog.text.count("without compiled layers") == 1
        other(EXAMPLES)
    assert not other.is_compiled


@pytest.mark.slow
def test_faulty_code_that_is_compiled_in_the_middle_of_a_pass_is_not_used():
    """The second layer has no window, so it needs code of its own. The first one's pass is repeated as it ran."""
    backends = iter([as_traced, zeroing])
    policy = compiled_policy(build("qwen2"))
    checkpoint_layers(policy.layers())
    with compiling_with(backward=lambda *traced: next(backends)(*traced)):
        assert_matches_plain_pass(policy, build("qwen2"))
    assert not policy.is_compiled


def test_code_that_is_compiled_again_later_is_proved_again():
    policy = compiled_policy(build("llama"))
    with compiling_with():
        policy.hidden_states(EXAMPLES).sum().backward()
    assert policy.is_compiled
    policy.zero_grad()
    with compiling_with(backward=zeroing):  # To torch another backend is a reason to compile again.
        assert_matches_plain_pass(policy, build("llama"))
    assert not policy.is_compiled


@pytest.mark.slow
def test_faulty_code_that_is_compiled_in_a_backward_pass_stops_the_run():
    policy = compiled_policy(build("llama"))
    checkpoint_layers(policy.layers())
    with compiling_with():
        loss = policy.hidden_states(EXAMPLES).sum()
    with compiling_with(backward=zeroing), pytest.raises(UserError, match=r"model\.compile=false"):
        loss.backward()


def with_large_keys():
    """As in Qwen2.5's first layer."""
    model = build("qwen2")
    attention = model.model.layers[0].self_attn
    attention.k_proj.bias.data.normal_(std=60)
    model.bfloat16()
    add_lora(model, LoraConfig(rank=4), seed=0)
    return model


def rounding_less(layer, forward):
    """As fused code does."""

    def run(hidden, *args, **kwargs):
        with torch.autocast("cpu", enabled=False):
            weights = {name: weight.float() for name, weight in layer.named_parameters()}
            with _reparametrize_module(layer, weights):
                return forward(hidden.float(), *args, **kwargs).to(hidden.dtype)

    return run


def test_rounding_that_parts_the_versions_widely_does_not_turn_compiling_off(monkeypatch):
    errors = []
    monkeypatch.setattr(compiling, "relative_error", lambda *two: errors.append(relative_error(*two)) or errors[-1])
    compiling_to(monkeypatch, rounding_less)
    policy = compiled_policy(with_large_keys(), precision="bf16")
    policy.hidden_states(EXAMPLES)
    between_the_versions = errors[0]
    assert policy.is_compiled and between_the_versions > 0.1


def test_a_proof_on_the_references_pass_does_not_stand_for_the_adapter(monkeypatch):
    def ignoring_the_adapter(layer, forward):
        def run(*args, **kwargs):
            is_on = any(map(lora_scale, lora_layers(layer).values()))
            with without_lora(layer) if is_on else nullcontext():
                return forward(*args, **kwargs)

        return run

    compiling_to(monkeypatch, ignoring_the_adapter)
    model = build("llama")
    add_lora(model, LoraConfig(rank=4, alpha=64), seed=0)
    policy = compiled_policy(model)
    with torch.no_grad():
        with without_lora(model):
            policy(EXAMPLES)
        assert policy.is_compiled
        policy(EXAMPLES)
    assert not policy.is_compiled


def without_gradient_of(name):
    def change(layer, forward):
        def run(*args, **kwargs):
            with _reparametrize_module(layer, {name: layer.get_parameter(name).detach()}):
                return forward(*args, **kwargs)

        return run

    return change


FAULTS = {
    "A's gradient is lost": without_gradient_of("self_attn.k_proj.lora_A.default.weight"),
    "B's gradient is lost": without_gradient_of("mlp.up_proj.lora_B.default.weight"),
    "the result is wrong": lambda _, forward: lambda *args, **kwargs: 1.2 * forward(*args, **kwargs),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_fault_is_found_beside_large_keys_and_while_the_adapter_is_zero(fault, monkeypatch, caplog):
    compiling_to(monkeypatch, FAULTS[fault])
    policy = compiled_policy(with_large_keys(), precision="bf16")
    before = copy.deepcopy(policy.state_dict())
    policy.hidden_states(EXAMPLES)
    assert not policy.is_compiled and "differs from float32" in caplog.text
    torch.testing.assert_close(policy.state_dict(), before, atol=0, rtol=0)
    assert all(weight.grad is None for weight in policy.parameters())


def test_a_sample_of_a_large_result_reaches_every_column(monkeypatch):
    monkeypatch.setattr(compiling, "MOST_COMPARED", 64)
    sample = compiling._sample(torch.arange(16).expand(64, 16))
    assert len(sample) <= 64 and len(sample.unique()) == 16


@pytest.mark.slow
def test_with_the_gpu_s_attention_one_graph_serves_every_layer_and_length(monkeypatch):
    """On meta tensors, which also shows that a pass never reads a value back."""
    monkeypatch.setattr(compiling, "compiled_problem", lambda *_: None)
    policy, _ = oracle.prepared_policy(build("qwen3"))
    policy.use_attention(attention.varlen_flash_attention)
    policy.device = torch.device("meta")
    compile_layers(policy.to(policy.device))
    checkpoint_layers(policy.mlps())
    graphs = compiled_graphs()
    with compiling_with():
        for part in (EXAMPLES[4:5], EXAMPLES, EXAMPLES[:7]):
            policy.hidden_states(part).sum().backward()
    assert compiled_graphs() == graphs + 1 and policy.is_compiled
