from collections import Counter

import pytest
import torch

from rlhf.config.schema.rollout import SamplingConfig
from rlhf.config.schema.train import ComputeConfig
from rlhf.models import placement, proof_cache
from rlhf.models.packed import fast_path
from rlhf.models.policy import Policy
from rlhf.models.proof_cache import ProofRecord
from rlhf.runtime.runtime import Runtime
from rlhf.sampling import selection
from tests.support.small_runs import dump, train, untimed
from tests.support.tiny import tiny_model


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    """Other tests' models are too small to be remembered, so their proofs always run."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setattr(proof_cache, "FEWEST_WEIGHTS", 0)
    monkeypatch.setattr(proof_cache, "process_is_ours", lambda: True)
    return tmp_path / "cache"


@pytest.fixture
def proofs(monkeypatch):
    """Counts the comparisons that are made."""
    counts = Counter()

    def count(module, name):
        real = getattr(module, name)
        monkeypatch.setattr(module, name, lambda *given, **named: counts.update([name]) or real(*given, **named))

    count(placement, "probe_output")
    count(fast_path, "output_disagreement")
    count(selection, "sampler_problem")
    return counts


def load():
    policy, runtime = Policy(tiny_model()), Runtime(ComputeConfig())
    placement.prepare_model(policy, runtime, 64)
    return selection.build_sampler(policy, runtime, SamplingConfig())


@pytest.mark.parametrize("changes", [{}, {"train__precision": "bf16", "model__lora__rank": 2}])
def test_a_second_run_proves_nothing_and_has_the_same_bits(tiny_llama, tmp_path, proofs, no_report, changes):
    first = train(tiny_llama, tmp_path / "first", **changes).folder
    assert len(proofs) == 3
    proofs.clear()
    second = train(tiny_llama, tmp_path / "second", **changes).folder
    assert not proofs
    assert (untimed(first), dump(first, 2)) == (untimed(second), dump(second, 2))


def test_a_failure_is_not_remembered(monkeypatch, caplog):
    monkeypatch.setattr(fast_path, "output_disagreement", lambda *_, **__: "planted")
    monkeypatch.setattr(selection, "sampler_problem", lambda *_, **__: "planted")
    for _ in range(2):
        caplog.clear()
        load()
        assert "takes the plain path" in caplog.text and "Sampling without a cache" in caplog.text


def test_a_cache_that_cannot_be_written_costs_only_time(cache, proofs):
    cache.write_text("not a folder")
    assert load().name == load().name == "engine"
    assert proofs["sampler_problem"] == 2


CHANGES = {
    "weights": lambda policy, _: policy.model.lm_head.weight.data.mul_(2),
    "dtype": lambda policy, _: policy.bfloat16(),
    "precision": lambda policy, _: setattr(policy, "compute_dtype", torch.bfloat16),
    "config": lambda policy, _: setattr(policy.model.config, "sliding_window", 4),
    "a layer's setting": lambda policy, _: setattr(policy.model.model.norm, "variance_epsilon", 1.0),
    "a patched layer": lambda policy, patch: patch.setattr(type(policy.model.model.norm), "forward", lambda _, x: x),
    "sharding": lambda policy, _: setattr(policy, "awaits_sharding", True),
    "versions": lambda _, patch: patch.setattr(proof_cache, "_installation", lambda: "newer"),
    "processor": lambda _, patch: patch.setattr(proof_cache, "_processor", lambda: ["another"]),
    "a library's switch": lambda _, patch: patch.setenv("ONEDNN_MAX_CPU_ISA", "ALL"),
    "a script": lambda _, patch: patch.setattr(proof_cache, "process_is_ours", lambda: False),
}


@pytest.mark.parametrize("change", CHANGES)
def test_any_change_asks_for_a_new_proof(change, monkeypatch):
    ProofRecord("proof", Policy(tiny_model()), 1).note_pass()
    policy = Policy(tiny_model())
    assert ProofRecord("proof", policy, 1).has_passed and not ProofRecord("proof", policy, 2).has_passed
    CHANGES[change](policy, monkeypatch)
    assert not ProofRecord("proof", policy, 1).has_passed
