"""Exit code 0 means a trained model, and any other ending loses as little as it can."""

import errno
import os
import pty
import re
import signal
import tempfile
from pathlib import Path

import pytest

import rlhf
from rlhf.cli.main import main
from rlhf.rewards.manager import FEWEST_JUDGED
from rlhf.runs.checkpoint import store
from rlhf.runs.checkpoint.manifest import read_state
from rlhf.runs.logs import read_run
from rlhf.runtime.signals import StopRequest
from tests.support.small_runs import checksum, train, untimed
from tests.training.marks import slow
from tests.training.test_resume import assert_same_run, kept, signal_after

pytestmark = pytest.mark.usefixtures("no_report")


def disk_is_full(*_, **__):
    raise OSError(errno.ENOSPC, "No space left on device")


@pytest.mark.parametrize("every", [slow(0), 1])
def test_weights_that_are_not_finite_are_never_written(every, tiny_llama, tmp_path):
    with pytest.raises(rlhf.TrainingError, match=r"not finite.*train\.lr"):
        train(tiny_llama, tmp_path, train__lr=1e39, train__steps=1, checkpoint__every=every)
    assert not any((tmp_path / name).exists() for name in ("model", "summary.json", "checkpoints"))


def test_a_run_in_which_nothing_had_a_score_fails(tiny_llama, tmp_path):
    with pytest.raises(rlhf.TrainingError, match="no completion had a score"):
        train(tiny_llama, tmp_path, lambda prompts, **_: [None] * len(prompts), algo="ppo")
    assert not (tmp_path / "model").exists() and len(untimed(tmp_path)) == 2


@pytest.mark.parametrize("failing", ["model", slow("log")])
def test_a_failed_last_write_keeps_the_weights_elsewhere(failing, tiny_llama, tmp_path, monkeypatch):
    save_file, elsewhere = store.save_file, tmp_path / "another disk"

    def save_elsewhere_only(tensors, path):
        (save_file if path.is_relative_to(elsewhere) else disk_is_full)(tensors, path)

    train(tiny_llama, tmp_path / "whole")
    with monkeypatch.context() as patch, pytest.raises(rlhf.TrainingError, match="No space left") as failure:
        patch.setenv("HOME", str(tmp_path / "home"))
        patch.setattr(tempfile, "gettempdir", lambda: str(elsewhere))
        patch.setattr(store, "save_file", save_elsewhere_only)
        target = {"model": "transformers.PreTrainedModel.save_pretrained", "log": "rlhf.runs.logs.write_records"}
        fill_disk = lambda *_: patch.setattr(target[failing], disk_is_full)  # noqa: E731
        train(tiny_llama, tmp_path / "run", callbacks=[fill_disk], checkpoint__every=0)

    rescued = Path(re.search(r"`rlhf export (.*) OUTPUT`", str(failure.value))[1])
    assert rescued.parent == elsewhere and main(["export", str(rescued), str(tmp_path / "out")]) == 0
    assert (tmp_path / "out/model.safetensors").read_bytes() == (
        tmp_path / "whole/model/model.safetensors"
    ).read_bytes()


def test_a_reward_that_goes_down_saves_the_steps_before(tiny_llama, tmp_path):
    is_down = []

    def judge(completion_ids, **_):
        if is_down:
            raise ConnectionError("down")
        return checksum(completion_ids)

    settings = {"train__steps": 4, "checkpoint__every": 0}
    train(tiny_llama, tmp_path / "whole", judge, **settings)
    with pytest.raises(rlhf.UserError, match="down"):
        train(
            tiny_llama,
            tmp_path / "run",
            judge,
            callbacks=[lambda step, _: is_down.extend([1] * (step == 2))],
            **settings,
        )
    assert kept(tmp_path / "run") == ["step-000002"]
    is_down.clear()
    train(tiny_llama, tmp_path / "run", judge, **settings)
    assert_same_run(tmp_path / "whole", tmp_path / "run")


def test_an_evaluation_that_fails_saves_its_own_step(tiny_llama, tmp_path):
    held_out_scores = [[1.0] * FEWEST_JUDGED]

    def judge(prompts, completion_ids, **_):
        return held_out_scores.pop() if prompts[0].startswith("held out") else checksum(completion_ids)

    (tmp_path / "eval.txt").write_text("".join(f"held out {number}\n" for number in range(FEWEST_JUDGED)))
    with pytest.raises(rlhf.UserError, match="pop from empty list"):
        train(tiny_llama, tmp_path / "run", judge, data__eval=str(tmp_path / "eval.txt"), checkpoint__every=0)
    assert kept(tmp_path / "run") == ["step-000002"] and len(untimed(tmp_path / "run")) == 2
    held_out_scores.append([0.5] * FEWEST_JUDGED)
    train(tiny_llama, tmp_path / "run", judge, data__eval=str(tmp_path / "eval.txt"), checkpoint__every=0)
    assert read_run(tmp_path / "run").series("eval/reward/mean") == {0: 1.0, 2: 0.5}


@pytest.mark.parametrize("failing", [slow("callback"), "estimator", slow("gradient")])
def test_other_failures_save_the_steps_before_too(failing, tiny_llama, tmp_path, monkeypatch):
    def break_something(step, _):
        if failing == "callback":
            raise KeyError("mine")
        if failing == "estimator":
            monkeypatch.setattr("rlhf.training.rl.advantages.run_estimator", lambda *_: {}["mine"])
        else:
            monkeypatch.setattr("rlhf.training.rl.loss.kl_loss", lambda logprobs, *_: logprobs * float("nan"))

    with pytest.raises((KeyError, rlhf.TrainingError), match=r"mine|not finite 3 times"):
        train(tiny_llama, tmp_path, callbacks=[break_something], train__minibatches=4, checkpoint__every=0)
    state = read_state(tmp_path / "checkpoints/step-000001")
    assert state["stage"]["cursor"] == 4
    assert state["learners"]["model"] == {"updates": 4, "skipped": 0, "skipped_in_a_row": 0}


@pytest.mark.slow
def test_a_run_that_only_warms_up_its_critic_fails_and_can_go_on(tiny_llama, tmp_path):
    settings = {"algo": "ppo", "critic__warmup_steps": 2, "checkpoint__every": 0}
    with pytest.raises(rlhf.TrainingError, match=r"critic\.warmup_steps"):
        train(tiny_llama, tmp_path, **settings)
    assert kept(tmp_path) == ["step-000002"] and not (tmp_path / "model").exists()
    assert "policy/loss" in train(tiny_llama, tmp_path, train__steps=3, **settings).metrics[2]


@pytest.mark.slow
def test_a_hangup_saves_unless_the_run_is_under_nohup(tiny_llama, tmp_path):
    before = signal.signal(signal.SIGHUP, signal.SIG_DFL)
    try:
        with pytest.raises(rlhf.Interrupted, match="SIGHUP"):
            train(tiny_llama, tmp_path / "plain", callbacks=[signal_after(1, signal.SIGHUP)])
        signal.signal(signal.SIGHUP, signal.SIG_IGN)
        run = train(tiny_llama, tmp_path / "nohup", callbacks=[signal_after(1, signal.SIGHUP)])
    finally:
        signal.signal(signal.SIGHUP, before)
    assert kept(tmp_path / "plain") == ["step-000001"] and len(run.metrics) == 2


@pytest.mark.filterwarnings("ignore:.*fork")
def test_output_after_a_hangup_goes_nowhere_and_does_not_fail():
    ours, terminal = pty.openpty()
    os.close(ours)
    if (child := os.fork()) == 0:
        code = 1
        try:
            os.dup2(terminal, 1)
            os.dup2(terminal, 2)
            signal.signal(signal.SIGHUP, signal.SIG_DFL)
            with StopRequest() as stop:
                signal.raise_signal(signal.SIGHUP)
                os.write(1, b"still here")
                code = int(stop.reason != "SIGHUP")
        finally:
            os._exit(code)
    os.close(terminal)
    assert os.waitpid(child, 0)[1] == 0
