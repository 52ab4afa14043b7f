"""An agent's fault costs its own episode, and a mistake in the keys is named before the first step."""

import asyncio
import os
import sys
import time
import urllib.request
from contextlib import suppress
from unittest.mock import Mock

import psutil
import pytest

import rlhf
from rlhf.rollout.agent.echoes import EchoMonitor
from rlhf.types import Completion, Episode, Prompt, Turn
from tests.rollout.agent import programs
from tests.rollout.agent.programs import PROGRAMS, Client, Refused, two_turns, user
from tests.rollout.episodes.playing import ScriptedSampler
from tests.rollout.episodes.worlds import add

ALONE = {"algo": "reinforce_pp", "rollout__group_size": 1}


@pytest.mark.parametrize(
    "keys",
    [
        {"env__agent": f"{PROGRAMS}:faulty"},
        pytest.param({"env__command": [sys.executable, programs.__file__, "faulty"]}, marks=pytest.mark.slow),
    ],
)
def test_a_crash_a_hang_or_no_call_costs_one_episode_and_nothing_stays_running(keys, play, tmp_path):
    def others_children(completions, **_):
        alive.extend(pid for pid in map(int, os.listdir(tmp_path)) if not has_ended(pid))
        return [0] * len(completions)

    alive = []
    data = [{"prompt": fault, "folder": str(tmp_path)} for fault in ("none", "raise", "exit", "hang", "never call")]
    keys = keys | ALONE | {"env__timeout": 2, "rollout__prompts_per_step": 5}
    records = play(data=data, rewards={"look": others_children}, **keys)
    errors = {record["prompt"]: record.get("error") for record in records}
    assert errors["none"] is None and "env.timeout" in errors["hang"] and "no reply" in errors["never call"]
    assert "exit status 3" in errors["exit"]
    assert ("KeyError: 'a bug'" if "env__agent" in keys else "exit status 1") in errors["raise"]
    assert {record["prompt"] for record in records if record.get("failed")} == {"raise", "exit", "hang"}
    assert play.metrics["episode/env_errors"] == 4 / 5
    assert len(os.listdir(tmp_path)) == 5 and not alive


def has_ended(pid):
    with suppress(psutil.NoSuchProcess):
        return not psutil.wait_procs([psutil.Process(pid)], timeout=20)[1]
    return True


@pytest.mark.slow
@pytest.mark.parametrize("fault", ["sleeps", "blocks", "insists"])
def test_on_threads_an_agent_that_stalls_is_ended_and_the_next_one_plays(fault, play):
    async def agent(row, base_url, api_key):
        client = Client(base_url, api_key)
        await asyncio.to_thread(client.ask, row["messages"])
        while row["prompt"] == "stall":
            if fault == "blocks":
                time.sleep(0.01)
                continue
            await asyncio.sleep(600 if fault == "sleeps" else 0.01)
            with suppress(Refused):
                await asyncio.to_thread(client.ask, [user("x" * 2000)])
        return 1

    keys = {"env__timeout": 1, "env__workers": 1, "rollout__prompts_per_step": 2, "data__shuffle": False}
    stalled, other = play(agent, data=["stall", "go"], **keys | ALONE)
    assert "env.timeout" in stalled["error"] and other["score"] == 1


@pytest.mark.slow
def test_waiting_for_the_model_is_no_hang(play):
    class Slow(ScriptedSampler):
        def step(self):
            time.sleep(1.5)
            return super().step()

    (record,) = play(two_turns, script=Slow(["Hello."]), env__timeout=1, **ALONE)
    assert record["finish_reason"] == "stop"


@pytest.mark.slow
def test_a_proxy_gets_no_call(play, monkeypatch):
    def agent(row, base_url, api_key):
        assert urllib.request.proxy_bypass_environment(base_url.split("/")[2])
        return two_turns(row, base_url, api_key)

    monkeypatch.setenv("http_proxy", "unused")
    for name in ("no_proxy", "NO_PROXY"):
        monkeypatch.delenv(name, raising=False)
    assert all("error" not in record for record in play(agent))
    assert "no_proxy" not in os.environ


# Like a client that is made on import, with neither an address nor a key.
FORGETFUL = """
import os
from tests.rollout.agent.programs import two_turns

DEFAULTS = os.environ["OPENAI_BASE_URL"], os.environ["OPENAI_API_KEY"]

def run(row, base_url, api_key):
    assert DEFAULTS[0] == base_url and "the-users-own" not in os.environ.values()
    assert os.environ["OPENAI_AGENTS_DISABLE_TRACING"] == "1"
    return two_turns(row, *DEFAULTS)
"""


@pytest.mark.slow
def test_a_client_that_is_given_nothing_gets_neither_the_users_key_nor_off_the_machine(play, tmp_path, monkeypatch):
    (tmp_path / "own.py").write_text(FORGETFUL)
    monkeypatch.setenv("OPENAI_API_KEY", "the-users-own")
    monkeypatch.delenv("OPENAI_AGENTS_DISABLE_TRACING", raising=False)
    with pytest.raises(rlhf.UserError, match="took its key from OPENAI_API_KEY"):
        play(env__agent=f"{tmp_path}/own.py:run")
    assert os.environ["OPENAI_API_KEY"] == "the-users-own" and "OPENAI_AGENTS_DISABLE_TRACING" not in os.environ


def test_a_client_in_the_trainers_process_that_is_given_nothing_stays_on_the_machine(play, monkeypatch):
    def forgetful(row, base_url, api_key):
        assert os.environ["OPENAI_BASE_URL"] == os.environ["OPENAI_API_BASE"] == base_url
        return two_turns(row, base_url, os.environ["OPENAI_API_KEY"])

    monkeypatch.setenv("OPENAI_API_KEY", "the-users-own")
    monkeypatch.setenv("OPENAI_BASE_URL", "the-users-address")
    with pytest.raises(rlhf.UserError, match="took its key from OPENAI_API_KEY"):
        play(agent=forgetful)
    assert os.environ["OPENAI_BASE_URL"] == "the-users-address" and "OPENAI_API_BASE" not in os.environ


def test_only_an_agent_that_runs_alone_may_put_its_key_in_the_trainers_environment(play, monkeypatch):
    def exporting(row, base_url, api_key):
        os.environ["OPENAI_API_KEY"] = api_key
        return two_turns(row, base_url, api_key)

    monkeypatch.setenv("OPENAI_API_KEY", "the-users-own")
    records = play(agent=exporting, env__concurrency=1)
    assert records and all(record["finish_reason"] != "env_error" for record in records)
    with pytest.raises(rlhf.UserError, match="could be trained in another episode"):
        play(agent=exporting)
    assert os.environ["OPENAI_API_KEY"] == "the-users-own"
    assert all(record["finish_reason"] != "env_error" for record in play(agent=two_turns))


@pytest.mark.slow
def test_a_number_that_the_model_wrote_is_no_commands_reward(play):
    command = {"env__command": [sys.executable, programs.__file__, "echoing"]}
    with pytest.raises(rlhf.UserError, match="seems to end with the model's answer"):
        play(script=["It is\n1e3"], **command)
    records = play(script=["1000"], rewards={"one": lambda completions, **_: [1, 1]}, reward__env__weight=0, **command)
    assert [record["score"] for record in records] == [1, 1]


def test_a_reward_may_equal_the_answer_by_chance():
    def paid(reward, text):
        return Episode(Prompt("", "", "", []), [Turn(Completion([], [], 0, "stop", text), reward=reward)], "stop")

    processes = Mock()
    monitor = EchoMonitor(processes)
    monitor.observe([paid(1, "It is 1.")] * 8)
    monitor.observe([paid(0.5, "It is 0.5"), paid(0, "It is 7"), paid(0, "No idea"), paid(None, "3")])
    assert not processes.raise_on_all.called
    monitor.observe([paid(0, "0")] * 24)
    assert processes.raise_on_all.called


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"agent": lambda row: 1}, r"def run\(row, base_url, api_key\)"),
        ({"agent": two_turns, "tools": [add]}, "env.tools has no effect"),
        ({"env__agent": f"{PROGRAMS}:two_turns", "env__command": "true"}, "both name the agent"),
        ({"env__command": "python 'agent.py"}, "cannot be split"),
        pytest.param({"env__command": "no-such-program"}, "no program that can be started", marks=pytest.mark.slow),
        pytest.param({"env__agent": f"{PROGRAMS}:missing"}, "has no `missing`", marks=pytest.mark.slow),
        pytest.param({"agent": lambda *given: str(two_turns(*given))}, "finite number", marks=pytest.mark.slow),
    ],
)
def test_mistakes_are_named(given, message, play):
    with pytest.raises(rlhf.UserError, match=message):
        play(**given)
