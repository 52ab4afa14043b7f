"""Episodes move independently, a failure costs one of them, and neither changes what the others write."""

import logging
import signal
import threading
from contextlib import nullcontext

import pytest

import rlhf
from rlhf.cli.main import main
from rlhf.sampling.engine.engine import Engine
from rlhf.sampling.engine.model_runner import ModelRunner
from tests.rollout.episodes.playing import WORLDS, call, episode_settings, play
from tests.rollout.episodes.worlds import Walk
from tests.support.launch import Fork, finish, overrides, run_commands
from tests.support.small_runs import dump, untimed

pytestmark = pytest.mark.usefixtures("no_report")


class Endless:
    def reset(self, seed=None):
        return f"A task of some length, whose number is {seed}.", {}

    def step(self, action):
        return "An observation that fills more than a page.", len(action), False, False, {}


def test_the_others_go_on_while_one_episode_waits(chat_model, tmp_path):
    first_step, others_have_ended = threading.Lock(), threading.Semaphore(0)

    class Blocking(Endless):
        turns = 0

        def step(self, action):
            self.turns += 1
            if first_step.acquire(blocking=False):
                assert all(others_have_ended.acquire(timeout=20) for _ in range(11))
            elif self.turns == 3:
                others_have_ended.release()
            return super().step(action)

    play(chat_model, tmp_path, env=Blocking, train__steps=1)
    assert [(row["turns"], row["finish_reason"]) for row in dump(tmp_path, 1)] == [(3, "max_turns")] * 12


def test_a_turn_continues_from_the_cached_pages_although_few_requests_are_open(chat_model, tmp_path, monkeypatch):
    step, submit = Engine.step, Engine.submit

    def one_at_a_time(self):
        """As with slow tools, the other episodes have no request in the engine while one is sampled."""
        if not self.scheduler.running:
            submit(self, held.pop(0))
        return step(self)

    held = []
    monkeypatch.setattr(Engine, "submit", lambda _, request: held.append(request))
    monkeypatch.setattr(Engine, "step", one_at_a_time)
    prefilled, prefill = [], ModelRunner.prefill

    def counted(self, admission):
        prefilled.extend(len(one.tokens) for one in admission.prefills)
        return prefill(self, admission)

    monkeypatch.setattr(ModelRunner, "prefill", counted)
    monkeypatch.setattr("rlhf.sampling.selection.sampler_problem", lambda *_: None)
    play(chat_model, tmp_path, env=Endless, env__max_turns=4, rollout__max_new_tokens=2, train__steps=1)
    rows = dump(tmp_path, 1)
    prompts = sum(len(row["prompt_ids"]) for row in rows[::3])
    # A turn computes again at most the partly filled page that the one before it ended in.
    assert sum(prefilled) <= prompts + sum(row["policy_mask"].count(0) + 16 * row["turns"] for row in rows)


def test_a_run_in_which_nearly_all_fail_stops_with_the_first_error_and_is_saved(chat_model, tmp_path):
    resets = []

    class Fading(Walk):
        def reset(self, seed=None):
            resets.append(seed)
            if len(resets) > 12:
                raise ConnectionError("the sandbox is gone")
            return super().reset(seed)

    with pytest.raises(rlhf.UserError, match=r"failed in 32 of the last 32 episodes.*the sandbox is gone"):
        play(chat_model, tmp_path, env=Fading, algo="ppo", train__steps=9)
    # One small batch may fail by chance, so two steps without a single token went by.
    assert [row["episode/env_errors"] for row in untimed(tmp_path)] == [0, 1, 1]
    assert (tmp_path / "checkpoints/step-000003").is_dir()
    assert len(set(resets)) == len(resets) // 3  # One seed for each group.


@pytest.mark.slow
def test_slow_tools_processes_and_a_kill_change_no_token(chat_model, tmp_path, monkeypatch, caplog):
    def command(folder):
        changes = {"env__path": f"{WORLDS}:ShakyWalk", "algo": "ppo", "checkpoint__every": 1, "train__lr": 1e-4}
        values = episode_settings(chat_model, tmp_path / folder, rollout__prompts_per_step=5, **changes)
        return ["train", *overrides(values)]

    with caplog.at_level(logging.WARNING):
        assert main(command("quick")) == 0
    assert "no board" in caplog.text and "fell off" in caplog.text
    rows = dump(tmp_path / "quick", 2)
    failed = [row for row in rows if row["finish_reason"] == "env_error"]
    assert {bool(row["turns"]) for row in failed} == {False, True} and len(failed) < len(rows) * 0.75
    assert all(row["error"] and max(filter(None, row["advantages"]), default=0) <= 0 for row in failed)
    assert all(row["score"] is None for row in failed if not row["turns"])
    assert all(row["score"] is not None for row in rows if row not in failed)
    assert untimed(tmp_path / "quick")[1]["episode/env_errors"] == len(failed) / len(rows)

    monkeypatch.setenv("WALK_IS_SLOW", "1")  # In both of the runs below.
    run_commands(2, [command("several")])
    monkeypatch.setenv("WALK_DIES_AFTER", str(tmp_path / "killed/checkpoints/step-000001"))
    finish(Fork("rlhf", *command("killed")), code=-signal.SIGKILL)
    monkeypatch.delenv("WALK_DIES_AFTER")
    assert main(["resume", str(tmp_path / "killed")]) == 0

    def episodes(folder):
        keys = ("prompt_ids", "completion_ids", "messages", "score", "finish_reason")
        return [[row[key] for key in keys] for step in (1, 2) for row in dump(tmp_path / folder, step)]

    assert episodes("quick") == episodes("several") == episodes("killed")


@pytest.mark.parametrize(("name", "stops"), [("lookup", True), ("no_such_tool", False)])
def test_a_tool_that_always_raises_stops_the_run_and_the_model_s_own_mistakes_do_not(name, stops, scripted):
    def lookup() -> str:
        """Looks."""
        raise ConnectionError("no database")

    with pytest.raises(rlhf.UserError, match=r"Every call failed.*no database") if stops else nullcontext():
        _, metrics = scripted([call(name), "Done."], tools=[lookup], rollout__group_size=32)
        assert metrics["tools/errors"] == 1
