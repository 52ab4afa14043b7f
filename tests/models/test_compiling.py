from contextlib import nullcontext

import pytest
import torch
from torch._dynamo.backends.common import aot_autograd
from torch._functorch.aot_autograd import make_boxed_func

from rlhf.models import flash_attention
from rlhf.models.activations import checkpoint_layers
from rlhf.models.compiling import compile_layers
from rlhf.models.packing import Example
from tests import oracle
from tests.models.test_fast_path import assert_matches_plain_pass, build, sequences


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()
    yield
    torch.compiler.reset()
    assert not torch.is_autocast_enabled("cpu")


def as_traced(graph, _inputs):
    return make_boxed_func(graph.forward)


def compiling_with(forward=as_traced, backward=as_traced):
    return torch.compiler.set_stance("default", force_backend=aot_autograd(fw_compiler=forward, bw_compiler=backward))


def test_compiled_layers_prove_themselves_under_activation_checkpointing(caplog):
    policy, _ = oracle.prepared_policy(build("llama"))
    compile_layers(policy)
    checkpoint_layers(policy.layers())
    with compiling_with():
        assert_matches_plain_pass(policy, build("llama"))
    assert policy.is_compiled and "without compiled layers" not in caplog.text


def test_a_compiler_that_loses_the_gradient_is_not_used(caplog):
    def zeroing(graph, _inputs):
        return make_boxed_func(lambda *args: [one * 0 if torch.is_tensor(one) else one for one in graph(*args)])

    policy, _ = oracle.prepared_policy(build("llama"))
    compile_layers(policy)
    with compiling_with(backward=zeroing):
        assert_matches_plain_pass(policy, build("llama"))
    assert not policy.is_compiled and caplog.text.count("without compiled layers") == 1


def test_with_the_gpu_s_attention_one_graph_serves_every_layer_and_length(monkeypatch):
    """On meta tensors, which also shows that a pass never reads a value back."""
    monkeypatch.setattr("rlhf.models.compiling.relative_error", lambda *_: 0.0)
    monkeypatch.setattr("rlhf.models.compiling._upstream", torch.ones_like)
    monkeypatch.setattr("rlhf.models.compiling.autocast", lambda *_, **__: nullcontext())  # It has no meta device.
    policy, _ = oracle.prepared_policy(build("qwen3"))
    policy.use_attention(flash_attention.varlen_flash_attention)
    policy.device = torch.device("meta")
    compile_layers(policy.to(policy.device))
    examples, graphs = [Example.predicting(*pair) for pair in sequences()], []
    with compiling_with(forward=lambda *traced: graphs.append(traced) or as_traced(*traced)):
        for part in (examples[4:5], examples, examples[:7]):
            policy.hidden_states(part).sum().backward()
    assert len(graphs) == 1 and policy.is_compiled
