"""Models that are wide enough for Numba's kernels, against transformers' own passes."""

import copy

import pytest
import torch
from transformers.models.llama.modeling_llama import LlamaMLP, LlamaRMSNorm

from rlhf.models.cpu_layers import use_cpu_kernels
from rlhf.models.layers import norm_formula, rebuild_cheap_activations
from rlhf.models.lm_head import TokenLoss
from rlhf.models.packed.batching import Example
from rlhf.models.policy import Policy
from rlhf.types import ModelInput
from tests.support import oracle
from tests.support.tiny import wide_model

START = list(range(30, 100))
EXAMPLES = [
    Example.predicting(ModelInput(prompt), list(range(first, first + length)))
    for prompt in (START, [*START[:40], 7, 8], [5])
    for first, length in ((110, 70), (120, 3))
]


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


def node_names(tensor):
    seen, waiting = set(), [tensor.grad_fn]
    while waiting:
        if (node := waiting.pop()) and node not in seen:
            seen.add(node)
            waiting += [source for source, _ in node.next_functions]
    return {type(node).__name__.removesuffix("Backward").removesuffix("Function") for node in seen}


ALL = {"RmsNorm", "Gated", "Rotation", "TreeAttention"}


@pytest.mark.parametrize(
    ("model_type", "precision", "kernels"),
    [
        ("llama", "fp32", ALL),
        ("qwen3", "fp32", ALL),
        ("gemma", "fp32", ALL),
        ("cohere", "fp32", {"Gated", "TreeAttention"}),  # It has other norms, and rotates neighbouring pairs.
        slow("llama", "bf16", ALL),
    ],
)
def test_log_probabilities_and_gradients_are_the_models_own(model_type, precision, kernels):
    model, plain = wide_model(model_type), wide_model(model_type)
    policy, _ = oracle.prepared_policy(model, precision=precision)
    loss, found = policy(EXAMPLES, TokenLoss(lambda logprobs, *_: logprobs.sum()))
    assert node_names(loss) & ALL == kernels
    loss.backward()
    expected = torch.cat([oracle.logprobs(plain, one.prompt.ids, one.targets) for one in EXAMPLES])
    expected.sum().backward()

    limit = 1e-5 if precision == "fp32" else 0.05
    assert oracle.relative_error([found], [expected.detach()]) < limit
    for (name, weight), (plain_name, own) in zip(model.named_parameters(), plain.named_parameters(), strict=True):
        assert name == plain_name
        assert oracle.relative_error([weight.grad], [own.grad]) < 2 * limit, name


def test_another_model_of_the_family_and_the_plain_path_keep_their_own_code():
    oracle.prepared_policy(wide_model("llama"))
    plain = oracle.prepared_policy(wide_model("llama"), fast_path=False)[0].model
    assert not node_names(plain(torch.tensor([START])).logits) & ALL


@pytest.mark.parametrize(
    "formula",
    [
        lambda x: x / (x.square().mean(-1, keepdim=True).sqrt() + 1e-6),
        lambda x: torch.rms_norm(x.clamp(-100, 100), [8], eps=1e-6),
        lambda x: torch.rms_norm(x.unflatten(-1, (2, 4)), [4], eps=1e-6).flatten(-2),
        lambda x: torch.layer_norm(x, [8], eps=1e-6),
    ],
)
def test_a_norm_that_only_looks_alike_has_no_formula(formula):
    class OtherRMSNorm(LlamaRMSNorm):
        def forward(self, hidden):
            return self.weight * formula(hidden)

    assert norm_formula(LlamaRMSNorm(8)) == (1e-6, 0)
    assert norm_formula(OtherRMSNorm(8)) is None


def test_an_mlp_that_only_looks_alike_stays():
    class ClampedMLP(LlamaMLP):
        def forward(self, x):
            return self.down_proj(self.act_fn(self.gate_proj(x)) * self.up_proj(x).clamp(-7, 7))

    model = wide_model("llama")
    model.model.layers[0].mlp.__class__ = ClampedMLP
    use_cpu_kernels(Policy(model), torch.float32)
    hidden = torch.randn(1, 3, 128)
    assert ["Gated" in node_names(layer.mlp(hidden)) for layer in model.model.layers] == [False, True]


def test_outputs_are_rebuilt_and_not_kept():
    model = wide_model("llama")
    plain, hidden = copy.deepcopy(model.model.layers[0]), torch.randn(1, 3, 128)
    use_cpu_kernels(Policy(model), torch.float32)
    layer, outputs = model.model.layers[0], []
    for linear in (layer.mlp.up_proj, layer.mlp.down_proj):
        linear.register_forward_pre_hook(lambda _, inputs: outputs.append(inputs[0]))
    with rebuild_cheap_activations():
        loss = layer.mlp(layer.input_layernorm(hidden)).square().sum()
    for output in outputs:
        output.data.fill_(torch.nan)
    loss.backward()
    plain.mlp(plain.input_layernorm(hidden)).square().sum().backward()
    assert oracle.relative_error(*([weight.grad for weight in one.mlp.parameters()] for one in (layer, plain))) < 1e-5


def test_a_compiler_gets_the_models_own_norm():
    model = wide_model("llama")
    use_cpu_kernels(Policy(model), torch.float32)
    hidden = torch.randn(1, 3, 128)
    compiled = torch.compile(model.model.norm, backend="eager", fullgraph=True)(hidden)
    assert "RmsNorm" not in node_names(compiled)
    torch.testing.assert_close(compiled, model.model.norm(hidden))
