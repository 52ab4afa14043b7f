"""MCP servers over stdio. Each start of one takes about a second, so the tests share them."""

import sys
from pathlib import Path

import psutil
import pytest

from rlhf.envs.base import EnvironmentFailure
from rlhf.errors import UserError
from tests.envs.playing import QUESTION, Player, call, contents, environments
from tests.rewards.test_function import has_ended, wait_for

SERVER = str(Path(__file__).with_name("server.py"))
COMMAND = [sys.executable, SERVER]


def servers_left():
    children = [child for child in psutil.Process().children(recursive=True) if child.status() != psutil.STATUS_ZOMBIE]
    return [child for child in children if child.cmdline() == COMMAND]


def test_a_shared_server_is_sent_no_call_twice_and_an_unknown_culprit_is_not_blamed(monkeypatch, tmp_path, capfd):
    monkeypatch.setenv("TEST_KEY", "secret")
    monkeypatch.setenv("TEST_OTHER", "secret")
    with environments(mcp={"a": {"command": COMMAND, "pass_env": ["TEST_KEY"]}}) as pool:
        player, bystander = Player(pool), Player(pool)
        note = player.opening.tools[0]["function"]
        assert (note["name"], note["description"]) == ("note", "Keeps a note, and gives all of them.")
        assert note["parameters"]["required"] == ["text"]
        assert contents(player.act(call("note", text="a"), call("note", text="b"))) == ["a", "a b"]
        assert player.ask("act", what="variables") == "TEST_KEY"
        assert player.act(call("act", what="raise"), call("act"), call("note", text="c")).tool_errors == 2

        left_behind = psutil.Process(int(player.ask("act", what="leave")))

        log = tmp_path / "payments.log"
        waiting = bystander.start(call("act", what=str(log)))
        wait_for(log.exists)
        with pytest.raises(EnvironmentFailure, match=r"env\.mcp\.a: at a call of `act`, the server died") as lost:
            player.ask("act", what="die")
        assert lost.value.blameless and waiting.exception().blameless
        wait_for(lambda: has_ended(left_behind))
    assert servers_left() == [] and log.read_text() == "paid\n"
    assert "\\x1b[2Jfrom the server" in capfd.readouterr().err


@pytest.mark.slow
def test_after_a_crash_among_several_calls_the_culprit_of_the_next_is_known(tmp_path):
    with environments(mcp={"a": {"command": COMMAND}}) as pool:
        log = tmp_path / "payments.log"
        waiting = Player(pool).start(call("act", what=str(log)))
        wait_for(log.exists)
        assert Player(pool).start(call("act", what="die")).exception().blameless and waiting.exception().blameless

        idle = psutil.Process(int(Player(pool).ask("act", what="0")))
        idle.kill()
        wait_for(lambda: has_ended(idle))
        waiting = Player(pool).start(call("act", what="0.5"))
        with pytest.raises(EnvironmentFailure, match="the server died") as lost:
            Player(pool).ask("act", what="die")
        assert not lost.value.blameless and waiting.result().tool_errors == 0
    assert servers_left() == [] and log.read_text() == "paid\n"


def test_an_episodes_own_server_ends_with_it():
    with environments(mcp={"a": {"command": COMMAND, "per_episode": True}}) as pool:
        player = Player(pool)
        own = psutil.Process(int(player.ask("act", what="0")))
        player.close()
        assert has_ended(own)
    assert servers_left() == []


@pytest.mark.slow
def test_a_server_for_each_episode_keeps_its_state_through_a_slow_call_and_is_ended_if_it_freezes():
    with environments(mcp={"a": {"command": COMMAND, "per_episode": True}}, timeout=1, workers=2) as pool:
        player, other = Player(pool), Player(pool)
        steps = [player.start(call("note", text="mine")), other.start(call("note", text="theirs"))]
        assert [contents(step.result()) for step in steps] == [["mine"], ["theirs"]]
        frozen = other.start(call("freeze"))
        assert "No answer within" in player.ask("act", what="2.5")
        assert player.ask("note", text="still") == "mine still"
        with pytest.raises(EnvironmentFailure, match="stopped answering"):
            frozen.result()
        third = pool.run(pool.new().reset(QUESTION, {}, 0))
        assert "still" in player.ask("note", text="more") and not third.done()
        player.close()
        assert third.result(60).tools
    assert servers_left() == []


@pytest.mark.parametrize(
    ("server", "message"),
    [
        ({"command": "no-such-program --flag"}, "did not start .*no-such-program"),
        ({"command": "true"}, "did not start .*Try `true` by hand"),
        ({"command": "true", "pass_env": ["NOT_SET_ANYWHERE"]}, "NOT_SET_ANYWHERE, which is not set"),
        ({"command": "true", "pass_env": ["KEY=secret"]}, "never their values"),
        ({"command": "python 'a"}, "cannot be split"),
        ({}, "command is required"),
    ],
)
def test_a_server_that_cannot_start_is_refused(server, message):
    with pytest.raises(UserError, match=message):
        environments(mcp={"a": server})


def test_a_server_that_never_answers_is_given_up(monkeypatch):
    monkeypatch.setattr("rlhf.envs.mcp.STARTUP_SECONDS", 0.1)
    with pytest.raises(UserError, match=r"did not answer within 0\.1 s"):
        environments(mcp={"a": {"command": ["sh", "-c", "cat >/dev/null"]}}, timeout=0.1)
