"""A pass that runs out of memory is tried again in less, and the run goes on as if nothing had happened."""

import re
from collections import Counter
from functools import partial
from unittest.mock import patch

import pytest
import torch

import rlhf
from rlhf.runs.checkpoint.store import read_tensors
from rlhf.sampling.engine.model_runner import ModelRunner
from tests.memory.squeezing import squeezed
from tests.support import oracle
from tests.support.launch import finish, launch_ranks, overrides
from tests.support.small_runs import PROMPTS, optimizer_steps, settings, train, untimed

pytestmark = pytest.mark.usefixtures("no_report")

PAIRS = [{"prompt": f"Question {n}:", "chosen": " yes" * n, "rejected": " no" * (7 - n)} for n in range(1, 7)]


def changes_in(log):
    return re.findall(r"Out of memory in (.*?)\. Trying again, and going on, with (.*?)\.", log)


def assert_same_run(start, folder, squeeze):
    """`start` takes a folder. Compares every gradient and every metric."""
    with optimizer_steps() as expected:
        start(folder / "roomy")
    with optimizer_steps() as found, squeeze:
        start(folder / "squeezed")
    for (_, gradients), (_, expected_gradients) in zip(found, expected, strict=True):
        assert oracle.relative_error(gradients, expected_gradients) < 1e-4
    for row, expected_row in zip(untimed(folder / "squeezed"), untimed(folder / "roomy"), strict=True):
        assert row == pytest.approx(expected_row, abs=1e-4, rel=1e-4)


def test_forward_passes_and_updates_halve_the_micro_batch_and_keep_it(tiny_llama, tmp_path, caplog):
    def start(folder):
        train(tiny_llama, folder, algo="ppo", train__lr=1e-5, algo__correction__kind="truncate")

    assert_same_run(start, tmp_path, squeezed(forward=150, backward=60))
    changes = changes_in(caplog.text)
    assert (changes[0][0], changes[-1][0]) == ("a forward pass", "an update")
    budgets = [int(change.split()[2]) for _, change in changes]
    assert budgets == sorted(set(budgets), reverse=True)


@pytest.mark.parametrize("kind", ["sft", "rm", "dpo"])
def test_supervised_updates_are_tried_again(kind, tiny_llama, tmp_path, caplog):
    rows = [{"prompt": pair["prompt"], "completion": pair["chosen"]} for pair in PAIRS] if kind == "sft" else PAIRS

    def start(folder):
        keys = {"model.name": tiny_llama, "run.dir": str(folder), "train.steps": 2, "data.holdout": None}
        getattr(rlhf, kind)(keys | {"log.wandb.mode": "disabled"}, data=rows)

    assert_same_run(start, tmp_path, squeezed(backward=80))
    assert {name for name, _ in changes_in(caplog.text)} == {"an update"}


def test_each_model_takes_checkpointing_when_the_user_has_set_the_micro_batch(tiny_llama, tmp_path, caplog):
    def start(folder):
        train(tiny_llama, folder, algo="ppo", train__micro_batch_tokens=60)

    assert_same_run(start, tmp_path, squeezed(backward=40, checkpointing_helps=True))
    assert changes_in(caplog.text) == [("an update", "activation checkpointing")] * 2


@pytest.mark.parametrize(
    ("keys", "advice"),
    [
        ({"train__micro_batch_tokens": 500}, r"Set train\.micro_batch_tokens below \d+"),
        ({"train__activation_checkpointing": False}, r"Set train\.activation_checkpointing=true"),
        ({}, r"even with activation checkpointing\. Lower .*rollout\.max_new_tokens"),
    ],
)
def test_when_nothing_is_left_to_change_the_error_says_what_to_set(keys, advice, tiny_llama, tmp_path, caplog):
    with squeezed(backward=0), pytest.raises(rlhf.TrainingError, match=f"Out of memory in an update.*{advice}"):
        train(tiny_llama, tmp_path, **keys)
    changes = " ".join(change for _, change in changes_in(caplog.text))
    assert ("micro-batches" in changes) == ("train__micro_batch_tokens" not in keys)
    assert ("checkpointing" in changes) == ("train__activation_checkpointing" not in keys)


def test_a_rollout_starts_its_open_requests_again_unless_the_user_sized_the_cache(tiny_llama, tmp_path, caplog):
    decode, engines = ModelRunner.decode, Counter()

    def fail_when_some_have_ended(runner, batch, steps):
        if len(batch) in range(5, 10) and not engines[runner]:  # Of 12. The proof at the start has 4.
            engines[runner] += 1
            raise torch.OutOfMemoryError
        return decode(runner, batch, steps)

    squeeze = patch.object(ModelRunner, "decode", fail_when_some_have_ended)
    assert_same_run(partial(train, tiny_llama), tmp_path, squeeze)
    assert caplog.text.count("Out of memory while sampling") == 1
    with squeeze, pytest.raises(rlhf.TrainingError, match=r"rollout phase\. Lower rollout\.cache_tokens"):
        train(tiny_llama, tmp_path / "sized", rollout__cache_tokens=1000)


def test_other_errors_are_not_tried_again(tiny_llama, tmp_path, monkeypatch, caplog):
    monkeypatch.setattr("tests.memory.squeezing._run_out", lambda *_: torch.ones(2) + torch.ones(3))
    with squeezed(backward=0), pytest.raises(RuntimeError, match="must match"):
        train(tiny_llama, tmp_path)
    assert not changes_in(caplog.text)


@pytest.mark.slow
def test_one_process_short_of_memory_takes_all_along_under_ddp_and_ends_all_under_fsdp2(tiny_llama, tmp_path):
    (tmp_path / "prompts.txt").write_text("\n".join(PROMPTS))
    keys = {"algo": "ppo", "train__lr": 1e-5, "rollout__prompts_per_step": 5}

    def command(sharding):
        paths = {
            "data__train": str(tmp_path / "prompts.txt"),
            "reward__mine__path": "tests.support.small_runs:checksum",
        }
        return [
            "train",
            *overrides(settings(tiny_llama, tmp_path / sharding, train__sharding=sharding, **keys | paths)),
        ]

    commands = [command("ddp"), command("fsdp2")]
    ranks = launch_ranks([commands] * 2, module="tests.memory.squeezing", GRACE_SECONDS="1")
    train(tiny_llama, tmp_path / "alone", **keys)
    first, last = (finish(rank, code=1) for rank in ranks)

    assert "an update" in dict(changes_in(" ".join(first.split())))
    for role in ("model", "critic"):
        states = (
            read_tensors(tmp_path / run / "checkpoints/step-000002", f"{role}-optimizer") for run in ("ddp", "alone")
        )
        moments = [[one for name, one in sorted(dict(state).items()) if name.endswith(":exp_avg")] for state in states]
        assert oracle.relative_error(*moments) < 1e-4
    assert re.search(r"Out of memory in the \w+ phase\. Lower train\.micro_batch_tokens", " ".join(last.split()))
