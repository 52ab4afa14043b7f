import copy

import pytest
import torch
from torch import nn

from rlhf.config.schema import LoraConfig
from rlhf.models.lora import add_lora
from rlhf.sampling import packed
from rlhf.sampling.packed import packed_for_decoding
from tests.models.test_fast_path import build
from tests.sampling.test_samplers import RELATED, assert_as_if_alone, generate, sampler_for


@pytest.fixture
def products(monkeypatch):
    calls, product = [], packed._packed_linear
    monkeypatch.setattr(packed, "_packed_linear", lambda *arguments: calls.append(1) or product(*arguments))
    return calls


@torch.no_grad()
def test_siblings_share_a_product_only_when_they_read_the_same_tensor(products):
    torch.manual_seed(0)
    plain = nn.ModuleDict({"q_proj": nn.Linear(6, 8), "k_proj": nn.Linear(6, 4, bias=False), "v_proj": nn.Linear(6, 2)})
    model, first, second = copy.deepcopy(plain), torch.randn(1, 3, 6), torch.randn(1, 3, 6)
    calls = [("k", first, 1), ("q", first, 1), ("v", first, 1), ("q", first, 2), ("q", first, 3), ("v", second, 4)]
    with packed_for_decoding(model, 3):
        for name, inputs, count in calls:
            torch.testing.assert_close(model[f"{name}_proj"](inputs), plain[f"{name}_proj"](inputs))
            assert len(products) == count
    model["q_proj"](first)
    assert len(products) == 4


@pytest.mark.parametrize(("model_type", "targets"), [("qwen2", None), ("qwen2", ["v_proj", "o_proj"]), ("gpt2", None)])
def test_lora_is_merged_at_its_present_weights_and_the_model_is_left_as_it_was(model_type, targets, products):
    model = build(model_type)
    add_lora(model, LoraConfig(rank=2, alpha=3, targets=targets), seed=0)
    sampler = sampler_for(model)
    for name, weight in model.named_parameters():
        if "lora_B" in name:
            nn.init.normal_(weight, std=0.3)
    before = copy.deepcopy(model.state_dict())
    results = generate(sampler, RELATED[:2])
    assert sampler.pack_weights and products
    torch.testing.assert_close(model.state_dict(), before, atol=0, rtol=0)

    plain = build(model_type)
    add_lora(plain, LoraConfig(rank=2, alpha=3, targets=targets), seed=0)
    plain.load_state_dict(before)
    assert_as_if_alone(results, plain)
