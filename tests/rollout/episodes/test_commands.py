"""`check`, `eval` and `compare` on episodes, and the keys that they need."""

import json
import re

import pytest

from rlhf.cli.main import main
from rlhf.memory import plan
from tests.rollout.episodes.playing import WORLDS, ScriptedSampler, call, episode_settings
from tests.support.launch import overrides
from tests.support.supervised import read_rows

pytestmark = pytest.mark.usefixtures("no_report")


def arguments(model, folder, **changes):
    return overrides(episode_settings(model, folder, **{"env__path": f"{WORLDS}:Walk"} | changes))


def test_check_shows_which_tokens_are_trained(chat_model, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr("rlhf.rollout.worker.build_sampler", lambda *_: ScriptedSampler([call("up"), "[red]One"]))
    changes = {"env__path": f"{WORLDS}:Counter", "rollout__max_new_tokens": 99, "rollout__stop_ids": []}
    assert main(["check", *arguments(chat_model, tmp_path / "run", **changes)]) == 1
    output = capsys.readouterr().out
    parts = re.findall(r"^(prompt|observation|turn \d) +\d+ +(not trained|trained) +(\S+)", output, re.MULTILINE)
    assert parts == [
        ("prompt", "not trained", "-"),
        ("turn 1", "trained", "-"),
        ("observation", "not trained", "-"),
        ("turn 2", "trained", "0.500"),
    ]
    assert "[red]One<|end|>" in output and re.search(r"tool calls in an episode, mean +1.0", output)
    assert not (tmp_path / "run").exists()


def test_a_study_without_data_is_evaluated_and_eval_plays_the_same_episodes(chat_model, tmp_path, monkeypatch):
    monkeypatch.setattr("rlhf.commands.compare.write_report", lambda *_, **__: None)
    study = [
        "compare.algos=[rloo]",
        "compare.seeds=2",
        *arguments(chat_model, tmp_path, data__holdout=6, train__steps=1),
    ]
    assert main(["compare", *study]) == 0
    assert json.loads((tmp_path / "results.json").read_text())["metric"] == "eval/reward/mean"
    run = tmp_path / "rloo-seed0"
    held_out, other_seed = (read_rows(tmp_path / f"rloo-seed{seed}/evals/step-000001.jsonl") for seed in (0, 1))
    seeds = [row["seed"] for row in held_out]
    assert seeds == [row["seed"] for row in other_seed] and len(set(seeds)) == 6
    assert not set(seeds) & {row["seed"] for row in read_rows(run / "rollouts/step-000001.jsonl")}

    assert main(["eval", str(run), f"against={run}", f"run.dir={tmp_path / 'eval'}"]) == 0
    assert read_rows(tmp_path / "eval/completions.jsonl") == held_out
    card = json.loads((tmp_path / "eval/eval.json").read_text())
    reward, turns = card["model"]["reward/env"], card["model"]["episode/turns"]
    assert (
        reward["low"] < reward["mean"] < reward["high"] and turns["mean"] == sum(row["turns"] for row in held_out) / 6
    )
    assert card["kl"]["mean"] == pytest.approx(0, abs=1e-4)


@pytest.mark.slow
def test_memory_is_planned_for_whole_episodes_and_only_a_firm_limit_refuses(chat_model, tmp_path, monkeypatch, capsys):
    shapes = []
    monkeypatch.setattr(plan, "memory_capacity", lambda _: 1e6)
    monkeypatch.setattr(plan, "fitted", lambda run: shapes.append(run.step) or run)
    changes = {"train__steps": 1, "env__max_observation_tokens": 100, "env__tools": f"{WORLDS}:add"}
    assert main(["train", *arguments(chat_model, tmp_path / "open", **changes)]) == 0
    assert main(["train", *arguments(chat_model, tmp_path / "firm", env__max_tokens=50, **changes)]) == 2
    assert [step.new_tokens for step in shapes] == [3 * 5 + 2 * 100, 50] and shapes[0].shared_tokens > 200
    assert "if episodes reach 215 tokens, which env.max_tokens can lower" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"reward__env__path": "tests.support.small_runs:checksum"}, "Give your source another"),
        ({"reward__mine__type": "env"}, "only for reward.env"),
        ({"data__holdout": 0.1}, "a number of episodes"),
    ],
)
def test_mistakes_are_named(changes, message, chat_model, tmp_path, capsys):
    assert main(["train", *arguments(chat_model, tmp_path, **changes)]) == 2
    assert message in capsys.readouterr().err
