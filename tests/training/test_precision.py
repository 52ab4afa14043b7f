"""Whole runs in fp16, and what a run says about its device and precision."""

import json
import shutil
from contextlib import contextmanager

import pytest
import torch

from rlhf.cli.main import main
from rlhf.models.loading import weights as loading
from rlhf.models.loading.source import Source
from rlhf.models.loading.weights import weights_fingerprint
from rlhf.runs.checkpoint import store
from rlhf.runtime import precision
from rlhf.runtime.optimizer import FIRST_SCALE
from rlhf.runtime.runtime import Runtime
from tests.support import supervised
from tests.support.launch import run_commands
from tests.support.small_runs import train, untimed
from tests.training.marks import slow

pytestmark = pytest.mark.usefixtures("no_report")


def record(folder):
    return json.loads((folder / "run.json").read_text())


def learners(folder, step):
    return store.read_state(folder / f"checkpoints/step-{step:06}")["learners"]


def assert_close(folder, expected_folder, names):
    """The first step, where the weights are still the same."""
    found, expected = untimed(folder)[0], untimed(expected_folder)[0]
    assert [found[name] for name in names] == pytest.approx([expected[name] for name in names], rel=0.02)


def test_a_run_says_and_records_what_ran(tiny_llama, tmp_path, caplog):
    caplog.set_level("INFO", "rlhf")
    train(tiny_llama, tmp_path)
    assert "Device: cpu, precision: fp32, sampler: engine." in caplog.messages
    assert [record(tmp_path)[name] for name in ("device", "precision", "sampler")] == ["cpu", "fp32", "engine"]
    train(tiny_llama, tmp_path, train__steps=3, train__device="cpu", model__fast_path=False)
    assert record(tmp_path)["sampler"] == "plain"


@pytest.mark.parametrize("kind", ["sft", slow("rm")])
def test_fp16_overflows_and_still_takes_float32_s_step(kind, tiny_llama, tmp_path):
    for name in ("fp32", "fp16"):
        supervised.run(kind, tiny_llama, tmp_path / name, train__precision=name, train__batch_size=1)
    state = learners(tmp_path / "fp16", 2)["model"]
    assert state["loss_scale"]["value"] < FIRST_SCALE and (state["updates"], state["skipped"]) == (2, 0)
    assert_close(tmp_path / "fp16", tmp_path / "fp32", ["train/loss", "train/grad_norm"])


@pytest.mark.parametrize("rank", [0, slow(2)])
def test_fp16_resumes_bit_for_bit(rank, tiny_llama, tmp_path):
    changes = {"algo": "ppo", "train__precision": "fp16", "model__lora__rank": rank}
    whole, broken = tmp_path / "whole", tmp_path / "broken"
    train(tiny_llama, whole, train__steps=3, **changes)
    train(tiny_llama, broken, train__steps=2, **changes)
    train(tiny_llama, broken, train__steps=3, **changes)
    assert untimed(whole) == untimed(broken) and learners(whole, 3) == learners(broken, 3)
    assert learners(whole, 3)["model"]["updates"] == 3
    assert (whole / "model/model.safetensors").read_bytes() == (broken / "model/model.safetensors").read_bytes()


@pytest.mark.slow
def test_fp16_on_two_processes_overflows_together(tiny_llama, tmp_path):
    changes = {"train__precision": "fp16", "train__device": "cpu", "train__batch_size": 2}
    supervised.run("rm", tiny_llama, tmp_path / "one", **changes)
    kinds = ("ddp", "fsdp2")
    run_commands(2, [supervised.command("rm", tiny_llama, tmp_path / k, train__sharding=k, **changes) for k in kinds])
    for kind in kinds:
        state = learners(tmp_path / kind, 2)["model"]
        assert state["loss_scale"]["value"] < FIRST_SCALE and state["updates"] == 2
        assert_close(tmp_path / kind, tmp_path / "one", ["train/loss", "train/grad_norm"])


@pytest.mark.slow
def test_on_a_card_without_bf16_a_run_keeps_the_precision_that_it_began_in(tiny_llama, tmp_path, monkeypatch):
    def as_on_a_t4(setting, _device, **options):
        return precision.choose_dtype(setting, torch.device("cuda"), **options)

    old = supervised.run("sft", tiny_llama, tmp_path / "old", model__lora__rank=2)
    unrecorded = shutil.copytree(old, tmp_path / "unrecorded")
    earlier = {name: value for name, value in record(old).items() if name not in ("device", "precision", "sampler")}
    (unrecorded / "run.json").write_text(json.dumps(earlier))

    monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda **_: False)
    for module in ("runtime.runtime", "training.trainer"):
        monkeypatch.setattr(f"rlhf.{module}.choose_dtype", as_on_a_t4)
    new = supervised.run("sft", tiny_llama, tmp_path / "new", model__lora__rank=2)
    for folder, expected in ((old, "fp32"), (unrecorded, "fp32"), (new, "fp16")):
        assert main(["resume", str(folder), "train.steps=3"]) == 0
        assert record(folder)["precision"] == expected


def test_a_fingerprint_is_the_same_in_every_precision(tiny_llama):
    source = Source("model.name", tiny_llama)
    models = [loading.load_language_model(source, dtype) for dtype in precision.DTYPES.values()]
    assert len(set(map(weights_fingerprint, models))) == 1


def test_tf32_spans_the_steps_and_not_the_loading(tiny_llama, tmp_path, monkeypatch):
    events, load = [], loading._load

    @contextmanager
    def tf32(_):
        events.append("on")
        yield
        events.append("off")

    monkeypatch.setattr(Runtime, "tf32", tf32)
    monkeypatch.setattr(loading, "_load", lambda *arguments: events.append("load") or load(*arguments))
    train(tiny_llama, tmp_path, callbacks=[lambda step, _: events.append(step)])
    assert events[:4] == ["load", "on", 1, 2] and events[-1] == "off"
