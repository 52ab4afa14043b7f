import copy

import pytest
import torch
from transformers.models.llama.modeling_llama import LlamaRMSNorm

from rlhf.kernels.numba.layers import RmsNormFunction
from rlhf.models.layers import FusedRmsNorm, fuse_layers, rebuild_cheap_activations
from tests.models.packed.test_fast_path import build
from tests.support import oracle


def fused_count(model):
    return sum(isinstance(module, FusedRmsNorm) for module in model.modules())


@pytest.mark.parametrize(("model_type", "count"), [("llama", 5), ("qwen3", 9), ("gemma2", 0), ("cohere", 0)])
def test_only_norms_with_the_same_formula_are_replaced_and_weights_keep_their_names(model_type, count):
    model = build(model_type)
    before = dict(model.named_parameters())
    oracle.prepared_policy(model)
    assert fused_count(model) == count
    assert [(name, id(weight)) for name, weight in model.named_parameters()] == [(n, id(w)) for n, w in before.items()]


@pytest.mark.parametrize("settings", [{"fast_path": False}, {"precision": "bf16"}])
def test_norms_stay_on_the_plain_path_and_in_bf16(settings):
    assert fused_count(oracle.prepared_policy(build("llama"), **settings)[0]) == 0


@pytest.mark.parametrize(
    "formula",
    [
        lambda x: x / (x.square().mean(-1, keepdim=True).sqrt() + 1e-6),
        lambda x: torch.rms_norm(x.clamp(-100, 100), [8], eps=1e-6),
        lambda x: torch.rms_norm(x.unflatten(-1, (2, 4)), [4], eps=1e-6).flatten(-2),
        lambda x: torch.layer_norm(x, [8], eps=1e-6),
    ],
)
def test_a_norm_that_only_looks_alike_stays(formula):
    class OtherRMSNorm(LlamaRMSNorm):
        def forward(self, hidden):
            return self.weight * formula(hidden)

    model = torch.nn.Sequential(OtherRMSNorm(8), LlamaRMSNorm(8))
    fuse_layers(model, norms=True)
    assert [type(module) for module in model] == [OtherRMSNorm, FusedRmsNorm]


@pytest.mark.parametrize("trains_weight", [True, False])
def test_the_gradient_is_the_numerical_one_for_transposed_heads_too(trains_weight):
    torch.manual_seed(0)
    hidden = torch.randn(1, 3, 2, 5, dtype=torch.float64, requires_grad=True)
    weight = torch.randn(5, dtype=torch.float64, requires_grad=trains_weight)
    assert torch.autograd.gradcheck(lambda x, w: RmsNormFunction.apply(x.transpose(1, 2), w, 0.1), (hidden, weight))


def test_a_norm_s_output_is_rebuilt_and_not_kept():
    torch.manual_seed(0)
    plain = torch.nn.Sequential(LlamaRMSNorm(8), torch.nn.Linear(8, 4))
    fused, hidden = copy.deepcopy(plain), torch.randn(1, 3, 8)
    fuse_layers(fused, norms=True)
    with rebuild_cheap_activations():
        normed = fused[0](hidden)
        loss = fused[1](normed).square().sum()
    normed.data.fill_(torch.nan)
    loss.backward()
    plain(hidden).square().sum().backward()
    assert oracle.relative_error(*([weight.grad for weight in model.parameters()] for model in (fused, plain))) < 1e-6


def test_a_compiled_norm_has_the_plain_gradient_without_the_custom_function():
    """torch 2.11 traces that function to a gradient of zero."""
    traced = []

    def backend(graph, inputs):
        traced.extend(node.target for node in graph.graph.nodes if node.op == "call_function")
        return graph

    torch.manual_seed(0)
    plain, hidden = LlamaRMSNorm(8, eps=0.1), torch.randn(1, 3, 8, requires_grad=True)
    torch.nn.init.normal_(plain.weight)
    compiled = torch.compile(FusedRmsNorm(plain.weight, 0.1), backend=backend, fullgraph=True)
    gradients = [torch.autograd.grad(norm(hidden).sin().sum(), (hidden, plain.weight)) for norm in (compiled, plain)]
    assert oracle.relative_error(*gradients) < 1e-6
    assert traced == [torch.rms_norm]
