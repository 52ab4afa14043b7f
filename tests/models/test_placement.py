import pytest
import torch

from rlhf.kernels.products import CpuLinear, narrow_where_exact
from rlhf.models.packed.batching import Example
from rlhf.models.placement import reference_copy
from rlhf.types import ModelInput
from tests.models.packed.test_fast_path import FAST, HYBRIDS, PLAIN, build, sequences
from tests.support import oracle

EXAMPLES = [Example.predicting(ModelInput(prompt), answer) for prompt, answer, *_ in sequences()]


def layer_bytes(policy):
    return sum(weight.nbytes for layer in policy.layers() for weight in layer.parameters())


@torch.no_grad()
@pytest.mark.parametrize("model_type", [*FAST, *HYBRIDS, *PLAIN])
def test_the_reference_of_a_bf16_checkpoint_gives_the_policy_s_bits(model_type):
    model = build(model_type)
    for weight in model.parameters():
        weight.copy_(weight.bfloat16())
    policy, _ = oracle.prepared_policy(model)
    assert torch.equal(reference_copy(policy, torch.float32)(EXAMPLES), policy(EXAMPLES))


@torch.no_grad()
@pytest.mark.parametrize("kind", [torch.nn.Linear, CpuLinear])
def test_a_narrow_layer_multiplies_as_it_did(kind):
    """At a real width, since the libraries agree on small products."""
    torch.manual_seed(0)
    layer, rows = kind(1536, 576).bfloat16().float(), torch.randn(40, 1536)
    expected = layer(rows)
    narrow_where_exact(layer)
    assert torch.bfloat16 in {weight.dtype for weight in layer.parameters()}
    assert torch.equal(layer(rows), expected)


@torch.no_grad()
def test_a_reference_is_held_in_bf16_only_where_that_rounds_nothing():
    policy, _ = oracle.prepared_policy(build("llama"))
    assert layer_bytes(reference_copy(policy, torch.float32)) == layer_bytes(policy)
    for weight in policy.parameters():
        weight.copy_(weight.bfloat16())
    assert layer_bytes(reference_copy(policy, torch.float32)) < 0.55 * layer_bytes(policy)
