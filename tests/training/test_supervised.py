"""What `rlhf sft`, `rm` and `dpo` promise alike: resuming, and the same gradient on several processes."""

import json
import shutil

import pytest
import torch

from rlhf.cli.main import main
from rlhf.runs.checkpoint.store import read_tensors
from tests.support.launch import run_commands
from tests.support.oracle import relative_error
from tests.support.small_runs import untimed
from tests.support.supervised import ANSWERS, LABELLED, PAIRS, command, held_out_scores, read_rows, run, write_rows
from tests.support.tiny import WIDE, save_tiny
from tests.training.marks import slow

pytestmark = pytest.mark.usefixtures("no_report")


def weights(folder):
    return (folder / "model/model.safetensors").read_bytes()


@pytest.mark.parametrize(("kind", "rank"), [slow("sft", 0), ("rm", 2)])
def test_resuming_and_extending_are_bit_for_bit(kind, rank, tiny_llama, tmp_path):
    settings = {"train__batch_size": 2, "eval__every": 2, "model__lora__rank": rank, "checkpoint__every": 2}
    settings["data__shuffle"] = True
    whole = run(kind, tiny_llama, tmp_path / "whole", train__steps=4, **settings)
    stopped = shutil.copytree(whole, tmp_path / "stopped", ignore=shutil.ignore_patterns("*4", "summary.*", "model"))
    extended = run(kind, tiny_llama, tmp_path / "extended", train__steps=2, **settings)
    for folder in (stopped, extended):
        assert main(["resume", str(folder), "train.steps=4"]) == 0
        assert (untimed(folder), weights(folder)) == (untimed(whole), weights(whole))


def test_changed_data_is_not_resumed(tiny_llama, tmp_path, caplog):
    folder = run("sft", tiny_llama, tmp_path / "run")
    write_rows(tmp_path / "sft.jsonl", ANSWERS[1:])
    assert main(["resume", str(folder), "train.steps=3"]) == 2
    assert "data.train: its content has changed" in caplog.text


def first_gradient(folder):
    """After one step, Adam's first moment is a tenth of it."""
    state = dict(read_tensors(folder / "checkpoints/step-000001", "model-optimizer"))
    return [state[name] for name in sorted(state) if name.endswith(":exp_avg")]


def test_two_processes_give_the_gradient_and_the_figures_of_one(tiny_llama, tmp_path):
    # With a batch of one, a process has no work of its own.
    cases = [("sft", "ddp", 5), ("sft", "fsdp2", 1), ("rm", "fsdp2", 5), ("rm", "ddp", 5)]
    wide = save_tiny(tmp_path / "wide", **WIDE)  # Numba's kernels must leave FSDP2 its weights to free.
    models = [tiny_llama, wide, tiny_llama, tiny_llama]

    def commands(name):
        common = {"train__steps": 1, "train__micro_batch_tokens": 40, "train__lr": 1e-5}
        training = [
            command(
                kind, models[index], tmp_path / f"{name}-{index}", train__sharding=how, train__batch_size=size, **common
            )
            for index, (kind, how, size) in enumerate(cases)
        ]
        evaluation = [f"{tmp_path}/{name}-0", f"against={tiny_llama}", f"data.eval={tmp_path}/sft.jsonl"]
        evaluation += [f"reward.model.name={tmp_path}/one-3/model", "rollout.max_new_tokens=4", "train.sharding=fsdp2"]
        return [*training, ["eval", *evaluation, f"run.dir={tmp_path}/{name}-eval"]]

    def direct(loss, name, **changes):
        """Its second step is the first with a margin, and with a reference point for KTO."""
        rows, size = (LABELLED, 5) if loss == "kto" else (PAIRS, 1)
        folder = tmp_path / loss / name
        folder.parent.mkdir(exist_ok=True)
        return command("dpo", tiny_llama, folder, rows, dpo__loss=loss, train__batch_size=size, **changes)

    alone = [*commands("one"), direct("kto", "one"), direct("ipo", "one"), direct("ipo", "begun", train__steps=1)]
    assert [main(arguments) for arguments in alone] == [0] * len(alone)
    together = [
        direct("kto", "two", train__micro_batch_tokens=20),
        direct("ipo", "two", train__sharding="fsdp2"),
        ["resume", str(tmp_path / "ipo/begun"), "train.steps=2"],
    ]
    run_commands(2, commands("two") + together)
    assert untimed(tmp_path / "kto/one")[1]["train/reference_point"] > 0.05
    for name in ("kto/two", "ipo/two", "ipo/begun"):
        folder = tmp_path / name
        assert untimed(folder)[1] == pytest.approx(untimed(folder.with_name("one"))[1], abs=1e-4, rel=1e-3)
    assert (tmp_path / "ipo/begun/reference.json").read_text() == (tmp_path / "ipo/one/reference.json").read_text()

    for index, (kind, *_) in enumerate(cases):
        one, two = tmp_path / f"one-{index}", tmp_path / f"two-{index}"
        assert relative_error(first_gradient(two), first_gradient(one)) < 1e-5
        assert untimed(two)[0] == pytest.approx(untimed(one)[0], abs=1e-4, rel=1e-4)
        assert kind == "sft" or torch.allclose(held_out_scores(two, 1), held_out_scores(one, 1), atol=1e-3)
    one, two = (json.loads((tmp_path / f"{name}-eval/eval.json").read_text()) for name in ("one", "two"))
    assert two["kl"] == pytest.approx(one["kl"], abs=1e-4)
    assert two["model"]["reward/mean"] == pytest.approx(one["model"]["reward/mean"], abs=1e-4)
    assert len(read_rows(tmp_path / "two-eval/completions.jsonl")) == len(ANSWERS)
