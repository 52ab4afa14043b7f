import errno
import json
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from transformers import AutoModelForSequenceClassification

import rlhf
from rlhf.cli.main import main
from rlhf.commands.export import export
from rlhf.runs.checkpoint import store
from rlhf.runs.records import FORMAT
from tests.support.launch import ROOT, Fork, finish
from tests.support.small_runs import PROMPTS, train, untimed
from tests.support.tiny import save_tiny
from tests.training.marks import slow

pytestmark = pytest.mark.usefixtures("no_report")
PPO = {"algo": "ppo", "algo__kl__target": 0.1, "algo__kl__horizon": 50, "train__schedule": "cosine", "train__steps": 4}


def signal_after(wanted, number=signal.SIGTERM):
    return lambda step, _: os.kill(os.getpid(), number) if step == wanted else None


def kept(folder):
    return sorted(path.name for path in (folder / "checkpoints").iterdir())


def contents(folder):
    return {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def assert_same_run(first, second):
    assert untimed(first) == untimed(second)
    assert contents(first / "rollouts") == contents(second / "rollouts")
    assert (first / "model/model.safetensors").read_bytes() == (second / "model/model.safetensors").read_bytes()


@pytest.mark.parametrize(
    ("number", "more"),
    [
        (signal.SIGTERM, {}),
        slow(signal.SIGUSR1, {"model__lora__rank": 2}),
        slow(signal.SIGINT, {"train__optimizer": "adamw_8bit"}),
    ],
)
def test_a_signal_saves_and_the_same_call_goes_on_bit_for_bit(number, more, tiny_llama, tmp_path, monkeypatch):
    monkeypatch.setattr(store, "FILE_BYTES", 40_000)
    train(tiny_llama, tmp_path / "whole", **PPO | more)
    with pytest.raises(rlhf.Interrupted, match=number.name):
        train(tiny_llama, tmp_path / "broken", callbacks=[signal_after(2, number)], **PPO | more)
    assert kept(tmp_path / "broken") == ["step-000002"]
    assert {path.suffix for path in (tmp_path / "broken/checkpoints/step-000002").iterdir()} == {
        ".json",
        ".safetensors",
    }
    train(tiny_llama, tmp_path / "broken", **PPO | more)
    assert_same_run(tmp_path / "whole", tmp_path / "broken")


def test_the_time_limit_saves_and_stops(tiny_llama, tmp_path):
    with pytest.raises(rlhf.Interrupted, match=r"train\.max_time after step 1"):
        train(tiny_llama, tmp_path, train__max_time=1e-6, checkpoint__every=0)
    assert kept(tmp_path) == ["step-000001"]


@pytest.mark.slow
def test_checkpoints_come_by_the_minute_or_not_at_all(tiny_llama, tmp_path):
    train(tiny_llama, tmp_path / "often", checkpoint__every=0, checkpoint__minutes=1e-9)
    train(tiny_llama, tmp_path / "never", checkpoint__every=0)
    assert kept(tmp_path / "often") == ["step-000001", "step-000002"] and not (tmp_path / "never/checkpoints").exists()
    with pytest.raises(rlhf.UserError, match="no whole checkpoint"):
        train(tiny_llama, tmp_path / "never", train__steps=3)


def test_the_last_checkpoints_and_the_best_are_kept(tiny_llama, tmp_path):
    def best_at_the_second_step(prompts, **_):
        if prompts == ["held out"]:
            return [next(held_out_scores)]
        return list(range(len(prompts)))

    held_out_scores = iter([9.0, 0.1, 0.7, 0.2, 0.7, 0.3])
    (tmp_path / "eval.txt").write_text("held out\n")
    changes = {"data__eval": str(tmp_path / "eval.txt"), "eval__every": 1, "checkpoint__every": 1, "train__steps": 5}
    train(tiny_llama, tmp_path / "run", best_at_the_second_step, **changes)
    assert kept(tmp_path / "run") == ["step-000002", "step-000004", "step-000005"]


@pytest.mark.slow
def test_a_finished_run_is_left_alone_unless_it_gets_more_steps(tiny_llama, tmp_path):
    train(tiny_llama, tmp_path / "whole", train__steps=3)
    train(tiny_llama, tmp_path / "extended")
    before = contents(tmp_path / "extended")
    train(tiny_llama, tmp_path / "extended")
    assert contents(tmp_path / "extended") == before
    train(tiny_llama, tmp_path / "extended", train__steps=3, checkpoint__keep=1)
    assert_same_run(tmp_path / "whole", tmp_path / "extended")


def test_another_experiment_is_refused_and_nothing_is_touched(tmp_path):
    model, folder = save_tiny(tmp_path / "model"), tmp_path / "run"
    train(model, folder)
    before = contents(folder)
    with pytest.raises(rlhf.UserError, match=r"(?s)seed.*train\.lr"):
        train(model, folder, train__lr=0.5, seed=3, train__micro_batch_tokens=9)
    with pytest.raises(rlhf.UserError, match=r"data\.train: its content has changed"):
        train(model, folder, data=[*PROMPTS, "new"], train__steps=3)
    with pytest.raises(rlhf.UserError, match=r"model\.name: its content has changed"):
        train(save_tiny(tmp_path / "model", seed=1), folder, train__steps=3)
    with pytest.raises(rlhf.UserError, match="not a run's folder"):
        train(model, tmp_path)
    assert contents(folder) == before


@pytest.mark.parametrize("harm", ["flipped bit", slow("missing file"), slow("empty manifest")])
def test_a_damaged_checkpoint_is_set_aside_for_the_one_before(harm, tiny_llama, tmp_path, caplog):
    train(tiny_llama, tmp_path / "whole", **PPO)
    with pytest.raises(rlhf.Interrupted):
        train(tiny_llama, tmp_path / "broken", callbacks=[signal_after(3)], checkpoint__every=1, **PPO)
    newest = tmp_path / "broken/checkpoints/step-000003"
    weights = newest / "critic-optimizer-000.safetensors"
    if harm == "flipped bit":
        weights.write_bytes(weights.read_bytes()[:-1] + bytes([weights.read_bytes()[-1] ^ 1]))
    elif harm == "missing file":
        weights.unlink()
    else:
        (newest / "manifest.json").write_text("")

    shutil.rmtree(shutil.copytree(tmp_path / "broken", tmp_path / "hopeless") / "checkpoints/step-000002")
    with pytest.raises(rlhf.UserError, match="Every checkpoint"):
        train(tiny_llama, tmp_path / "hopeless", **PPO)
    train(tiny_llama, tmp_path / "broken", **PPO)
    assert "step-000003 is damaged" in caplog.text and list(newest.parent.glob("step-000003.damaged-*"))
    assert_same_run(tmp_path / "whole", tmp_path / "broken")


@pytest.mark.slow
def test_a_replaced_reward_model_or_adapter_s_base_is_refused(tmp_path):
    def save_judge(seed):
        return save_tiny(tmp_path / "judge", seed=seed, auto_class=AutoModelForSequenceClassification, num_labels=1)

    changes = {"reward__model__name": save_judge(1), "model__lora__rank": 2}
    train(save_tiny(tmp_path / "model"), tmp_path / "run", **changes)
    save_judge(2)
    with pytest.raises(rlhf.UserError, match=r"reward\.model\.name: its content has changed"):
        train(str(tmp_path / "model"), tmp_path / "run", train__steps=3, **changes)
    save_tiny(tmp_path / "model", seed=1)
    with pytest.raises(rlhf.UserError, match="has changed since the adapter was trained"):
        export(tmp_path / "run", tmp_path / "out", dtype=None, adapter=False)


@pytest.mark.slow
def test_a_signal_saves_even_if_standard_error_is_gone(tiny_llama, tmp_path, monkeypatch):
    def broken_pipe(*_):
        raise BrokenPipeError

    monkeypatch.setattr("rlhf.runtime.signals.os", SimpleNamespace(write=broken_pipe, getppid=os.getppid))
    with pytest.raises(rlhf.Interrupted):
        train(tiny_llama, tmp_path, callbacks=[signal_after(1, signal.SIGINT)])
    assert kept(tmp_path) == ["step-000001"]


def test_a_run_stored_in_format_1_goes_on_as_it_did_then(tmp_path, monkeypatch):
    """tests/stored/ is frozen. Never write it again: a release that cannot open it has broken users' runs."""
    monkeypatch.chdir(shutil.copytree(ROOT / "tests/stored/format-1", tmp_path / "stored"))
    expected = untimed(Path("run"))[1]  # It was killed after this step, and its checkpoint is of the one before.
    assert main(["export", "run", "exported"]) == main(["resume", "run"]) == 0
    first, second, _ = untimed(Path("run"))
    assert first["step"] == 1 and {name: second[name] for name in expected} == pytest.approx(expected, abs=1e-4)


def test_a_newer_format_is_refused_and_not_taken_for_damage(tiny_llama, tmp_path):
    train(tiny_llama, tmp_path)
    (tmp_path / "checkpoints/step-000002/manifest.json").write_text(json.dumps({"format": FORMAT + 1}))
    with pytest.raises(rlhf.UserError, match="Upgrade"):
        train(tiny_llama, tmp_path, train__steps=3)


def test_a_full_disk_leaves_the_last_checkpoint_usable(tiny_llama, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))

    def write_half(_, path):
        path.write_bytes(b"half")
        raise OSError(errno.ENOSPC, "No space left on device")

    def fill_disk(step, _):
        if step == 2:
            monkeypatch.setattr(store, "save_file", write_half)

    train(tiny_llama, tmp_path / "whole", **PPO)
    save_file = store.save_file
    with pytest.raises(rlhf.TrainingError, match=r"No space left.*rlhf resume"):
        train(tiny_llama, tmp_path / "broken", callbacks=[fill_disk], checkpoint__every=1, checkpoint__keep=1, **PPO)
    assert kept(tmp_path / "broken") == ["step-000001"]
    monkeypatch.setattr(store, "save_file", save_file)
    train(tiny_llama, tmp_path / "broken", **PPO)
    assert_same_run(tmp_path / "whole", tmp_path / "broken")


def test_two_live_runs_cannot_share_a_folder_and_the_lock_dies_with_its_process(tiny_llama, tmp_path):
    hold = (
        "import os, sys, pathlib; from rlhf.runs.lock import RunFolder, locked\n"
        "lock = locked(RunFolder(pathlib.Path(sys.argv[1]))); lock.__enter__()\n"
        "if os.fork(): print(flush=True)\n"
        "sys.stdin.read()"
    )
    with subprocess.Popen(
        [sys.executable, "-c", hold, tmp_path], stdin=subprocess.PIPE, stdout=subprocess.PIPE
    ) as other:
        other.stdout.readline()
        with pytest.raises(rlhf.UserError, match="a live run is using"):
            train(tiny_llama, tmp_path)
        other.kill()
        other.wait()
        assert len(train(tiny_llama, tmp_path).metrics) == 2  # While its forked child still lives.


def test_a_run_leaves_no_tensors_behind(tiny_llama, tmp_path):
    import gc

    def live_weights():
        return sum(type(thing) is torch.nn.Parameter for thing in gc.get_objects())

    gc.collect()
    before = live_weights()
    run = train(tiny_llama, tmp_path, algo="ppo")
    assert live_weights() == before and run.folder == tmp_path


@pytest.mark.slow
def test_sigkill_at_random_moments_changes_nothing():
    assert "bit for bit" in finish(Fork("scripts.kill_and_resume", "--kills", 4, "--steps", 6))
