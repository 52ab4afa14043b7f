"""Folders that release 0.1.0 wrote still open, and give what that release computed from them.

tests/stored/ is frozen. Never write it again: a release that cannot open it has broken users' runs.
"""

import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from rlhf.cli.main import main
from tests.support.launch import ROOT
from tests.support.small_runs import untimed

REWARD_MODELS = ["rm", "rm-lora"]
SINGLE_RUNS = ["sft", "lora", *REWARD_MODELS]
STUDY_RUNS = ["study/rloo-seed0", "study/grpo-seed0"]  # One has finished, and the other was killed.
SAMPLING = ["data.eval=problems.csv", "rollout.max_new_tokens=4"]


@pytest.fixture(autouse=True)
def in_a_copy(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(ROOT / "tests/stored/format-1-more", tmp_path / "stored"))


def read_json(*parts):
    return json.loads(Path(*parts).read_text())


def assert_holds(found, expected, where="the result"):
    """Later releases may add keys, and another processor rounds differently."""
    if isinstance(expected, dict):
        for key in expected:
            assert_holds(found[key], expected[key], f"{where}: {key}")
    elif isinstance(expected, list):
        assert len(found) == len(expected), where
        for index, item in enumerate(expected):
            assert_holds(found[index], item, f"{where}: {index}")
    elif isinstance(expected, float):
        assert found == pytest.approx(expected, abs=1e-4, rel=1e-4), where
    else:
        assert found == expected, where


def assert_has_released_steps(run):
    assert_holds(untimed(Path(run)), untimed(Path("expected", run)), run)
    assert Path(run, "model/model.safetensors").exists()


@pytest.mark.parametrize("run", SINGLE_RUNS)
def test_a_run_goes_on_from_its_checkpoint_as_it_did_then(run, no_report, caplog):
    assert main(["resume", run]) == 0
    assert f"Going on from {run}/checkpoints/step-000002" in caplog.text
    assert_has_released_steps(run)


def test_a_study_goes_on_to_the_same_results(no_report, caplog):
    finished = Path("study/rloo-seed0/metrics.jsonl").read_bytes()
    assert main(["resume", "study"]) == 0
    assert Path("study/rloo-seed0/metrics.jsonl").read_bytes() == finished
    assert "Going on from study/grpo-seed0/checkpoints/step-000002" in caplog.text
    for run in (*STUDY_RUNS, "study/rloo-seed1", "study/grpo-seed1"):
        assert_has_released_steps(run)

    expected = read_json("expected/study/results.json")
    del expected["verdict"]  # Its wording may change.
    for arm in expected["arms"].values():
        del arm["seconds"], arm["peak_memory_gb"]
    assert_holds(read_json("study/results.json"), expected)


@pytest.mark.parametrize("run", SINGLE_RUNS + STUDY_RUNS)
def test_export_writes_the_same_weights(run):
    assert main(["export", run, "exported"]) == 0
    expected = load_file(f"expected/{run}/exported.safetensors")
    torch.testing.assert_close(load_file("exported/model.safetensors"), expected)


def assert_evaluates_as_released(run, *arguments):
    assert main(["eval", *arguments, "eval.samples=2", "run.dir=evaluated"]) == 0
    assert_holds(read_json("evaluated/eval.json"), read_json("expected", run, "eval.json"))


@pytest.mark.parametrize("run", ["lora", *STUDY_RUNS])
def test_a_policy_evaluates_as_it_did_with_its_own_settings(run):
    assert main(["eval", run]) == 2  # A copy cannot be told from a stranger's run, and this one names a Python file.
    assert_evaluates_as_released(run, run, "against=start", "--trust")


def test_a_supervised_model_evaluates_as_it_did():
    reward = ["reward.mine.path=reward.py:checksum", "reward.mine.in_process=true"]
    assert_evaluates_as_released("sft", "sft", "against=start", *SAMPLING, *reward)


@pytest.mark.parametrize("run", REWARD_MODELS)
def test_a_reward_model_scores_as_it_did(run):
    assert main(["export", run, "exported"]) == 0
    # One completion holds <|user|>. The release read that as the control token, which a model must now ask for.
    tokenizer_config = read_json("exported/tokenizer_config.json")
    tokenizer_config["rlhf_scoring_format"]["control_tokens"] = True
    Path("exported/tokenizer_config.json").write_text(json.dumps(tokenizer_config))
    assert_evaluates_as_released(run, "start", *SAMPLING, "reward.model.name=exported")


@pytest.mark.parametrize(
    ("folder", "shown"),
    [
        ("sft", ["train/loss", "chats.jsonl"]),
        ("rm", ["eval/accuracy", "pairs.jsonl"]),
        ("lora", ["critic/loss", "Half of 1, as a decimal?"]),
        ("study", ["rloo", "grpo", "reward/mine"]),
    ],
)
def test_a_report_shows_what_the_folder_holds(folder, shown):
    assert main(["report", folder, "-o", "page.html"]) == 0
    page = Path("page.html").read_text()
    assert [text for text in shown if text not in page] == []
