import logging

import pytest
import torch

from rlhf.config.schema.train import ComputeConfig
from rlhf.runtime.runtime import Runtime
from rlhf.training import bf16_gain

LARGE = torch.nn.Linear(10_000, 10_000, device="meta")


@pytest.mark.parametrize(
    ("model", "instructions", "precision", "products", "said"),
    [
        (LARGE, "avx512_bf16", "auto", 2.0, True),
        (LARGE, "bf16", "auto", 2.0, True),
        (LARGE, "avx512_bf16", "auto", 1.1, False),
        (LARGE, "avx512_bf16", "bf16", 2.0, False),
        (LARGE, "avx512_f", "auto", 2.0, False),
        (torch.nn.Linear(9, 9, device="meta"), "amx_bf16", "auto", 2.0, False),
    ],
)
def test_bf16_is_suggested_only_where_it_pays(model, instructions, precision, products, said, monkeypatch, caplog):
    caplog.set_level(logging.INFO, "rlhf")
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {instructions: True})
    monkeypatch.setattr(bf16_gain, "product_gain", lambda: products)
    bf16_gain.suggest_bf16(model, Runtime(ComputeConfig(device="cpu", precision=precision)))
    assert ("train.precision=bf16" in caplog.text) == said
    assert not said or " about 1." in caplog.text  # Less than its products gain.


def test_measuring_draws_no_random_number():
    before = torch.get_rng_state()
    assert bf16_gain.product_gain() > 0
    assert torch.equal(torch.get_rng_state(), before)
