"""What the last release of format 1 stored goes on to the weights that it would have reached itself.

tests/stored/ is frozen. Never write it again: a release that cannot open it has broken users' runs.
"""

import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from rlhf.cli.main import main
from rlhf.models.peft.lora_layer import LoraLinear
from rlhf.models.placement import frozen_copy
from rlhf.runs.folder import RunFolder
from rlhf.runs.records import FORMAT, read_records
from rlhf.runtime import precision
from tests.release.test_stored import read_json
from tests.support.launch import ROOT

pytestmark = pytest.mark.usefixtures("no_report")
STUDY_RUNS = ["study/dppo-seed0", "study/cispo-seed0", "study/maxrl-seed0"]  # Only the first had begun.


@pytest.fixture(autouse=True)
def in_a_copy(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(ROOT / "tests/stored/format-1-last", tmp_path / "stored"))


def same_command(run):
    return read_json(run, "run.json")["command"][1:]


def weights(run, step):
    return load_file(f"{run}/checkpoints/step-{step:06}/model-weights-000.safetensors")


def released_weights(run):
    return load_file(f"expected/{run}/weights.safetensors")


def distance(first, second):
    return torch.cat([(first[name] - second[name]).flatten() for name in second]).norm()


def assert_has_released_weights(run):
    # A step moves a weight by about 0.01, and another processor rounds differently.
    torch.testing.assert_close(weights(run, 4), released_weights(run), atol=1e-4, rtol=0)
    assert RunFolder(Path(run)).record()["format"] == FORMAT


@pytest.mark.parametrize("run", ["on-adapter", "tools", "distill", "rm", "sft-lora"])
def test_a_run_resumes_to_the_released_weights(run, caplog):
    assert main(["resume", run]) == 0
    assert f"Going on from {run}/checkpoints/step-000002" in caplog.text
    assert_has_released_weights(run)


def test_the_same_command_goes_on_to_them_too():
    assert main(same_command("episodes")) == 0
    assert_has_released_weights("episodes")
    assert not RunFolder(Path("episodes")).experiment()[1]["log"]["wandb"]["samples"]


@pytest.mark.parametrize("run", ["bf16", "bf16-lora"])
def test_a_run_in_16_bits_differs_only_by_its_corrected_rounding(run, monkeypatch):
    monkeypatch.delitem(precision.DROPPED_BITS, torch.bfloat16)
    monkeypatch.setattr("rlhf.training.rl.models.reference_copy", frozen_copy)
    monkeypatch.delattr(LoraLinear, "forward")
    start = weights(run, 2)
    assert main(same_command(run) if run == "bf16" else ["resume", run]) == 0

    # On the processor that wrote them the weights are equal. Another rounds a few 16-bit sums the other way.
    expected = released_weights(run)
    assert distance(weights(run, 4), expected) < 0.05 * distance(start, expected)
    assert not [name for name in read_records(Path(run, "metrics.jsonl"))[-1] if name.startswith("correction/")]


def test_a_study_goes_on_by_the_same_command_with_the_presets_that_it_had(monkeypatch):
    monkeypatch.setattr("rlhf.commands.compare.write_report", lambda *_, **__: None)
    assert main(same_command(STUDY_RUNS[0])) == 0
    for run in STUDY_RUNS:
        assert_has_released_weights(run)


def test_resume_may_set_a_free_key_to_todays_default():
    assert main(["resume", "sft-lora", "train.offload_frozen=null"]) == 0
    train = RunFolder(Path("sft-lora")).experiment()[1]["train"]
    assert (train["offload_frozen"], train["activation_checkpointing"]) == (None, False)
