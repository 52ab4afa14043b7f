"""Code from a file runs in a bounded pool of processes, and what it does there costs no other episode."""

import os
import random
import signal
from pathlib import Path

import numpy as np
import psutil
import pytest

from rlhf.envs.base import Action, EnvironmentFailure
from rlhf.workers.failure import Failed
from tests.envs.playing import QUESTION, Player, call, contents, environments, write
from tests.rewards.test_function import has_ended, wait_for

UNRULY = str(Path(__file__).with_name("unruly.py"))
GAME, DESK = {"environment": "game"}, {"environment": "desk"}


@pytest.fixture(scope="module")
def tools():
    with environments([f"{UNRULY}:run"], timeout=1) as pool:
        yield pool


@pytest.fixture(scope="module")
def classes():
    with environments(path=f"{UNRULY}:CLASSES", timeout=1, workers=3) as pool:
        yield pool


def say(player, code):
    return contents(player.say(code))[0]


def test_a_tool_that_crashes_or_will_not_end_costs_one_call_and_its_episode_begins_a_new_worker(tools):
    faults = {"os._exit(9)": "crashed", "os.killpg(0, 9)": "crashed", "9**9**9": "No answer", "swallow()": "No answer"}
    players = [Player(tools, seed=3) for _ in faults]
    first = [player.ask("run", code="random.random(), np.random.rand()") for player in players]
    steps = [player.start(call("run", code=code)) for player, code in zip(players, faults, strict=True)]
    for step, error in zip(steps, faults.values(), strict=True):
        assert error in contents(step.result())[0]
    second = [player.ask("run", code="random.random(), np.random.rand()") for player in players]
    assert set(first) == set(second) == {str((random.Random(3).random(), np.random.RandomState(3).rand()))}
    for player in players:
        player.close()


def test_what_an_episode_does_to_its_process_lasts_for_it_and_reaches_no_other(tools, tmp_path):
    look = "os.getcwd(), os.environ.get('MARK'), sys.stderr is None"
    player, neighbour = Player(tools), Player(tools)
    before = neighbour.ask("run", code=look)
    player.ask("run", code=f"os.chdir('{tmp_path}'), os.environ.update(MARK='x'), setattr(sys, 'stderr', None)")
    player.ask("run", code="random.seed(1)")
    assert neighbour.ask("run", code="random.random()") == str(random.Random(0).random())
    assert player.ask("run", code="random.random()") == str(random.Random(1).random())
    worker = player.ask("run", code="os.getpid()")
    assert (neighbour.ask("run", code=look), player.ask("run", code=look)) == (before, str((str(tmp_path), "x", True)))
    player.close()
    later = Player(tools)
    assert (later.ask("run", code="os.getpid()"), later.ask("run", code=look)) == (worker, before)
    assert worker != str(os.getpid())


def test_an_alarm_or_a_thread_that_an_episode_leaves_behind_reaches_no_other(tools):
    def then(leave, look):
        first = Player(tools)
        worker = first.ask("run", code=f"({leave}, os.getpid())[1]")
        first.close()
        second = Player(tools)
        found = second.ask("run", code="os.getpid()") == worker, second.ask("run", code=look)
        second.close()
        return found

    assert then("signal.alarm(600)", "signal.alarm(0)") == (True, "0")
    threading = "sys.modules['threading']"
    for thread in ("Timer(600, print)", "Thread(target=swallow, daemon=True)"):
        assert then(f"{threading}.{thread}.start(), time.sleep(0.05)", f"{threading}.active_count()") == (False, "1")
    assert then(f"{threading}.Thread(target={threading}.Event().wait, daemon=True).start()", "1") == (True, "1")


def test_subprocesses_end_with_their_episode_even_if_they_left_the_group(tools):
    player = Player(tools)
    child = player.ask("run", code="subprocess.Popen(['sleep', '600'], start_new_session=True).pid")
    daemon = player.ask("run", code="subprocess.getoutput('setsid sleep 600 >/dev/null 2>&1 & echo $!')")
    left = [psutil.Process(int(pid)) for pid in (child, daemon)]
    assert not any(map(has_ended, left))
    player.close()
    wait_for(lambda: all(map(has_ended, left)))


def test_calls_that_wait_overlap_beyond_the_number_of_cores(tmp_path, monkeypatch, capfd):
    monkeypatch.setattr("rlhf.workers.pool.COMPUTING_AT_ONCE", 2)
    with environments(path=f"{UNRULY}:Game") as pool:
        steps = [Player(pool).start(text=f"meet('{tmp_path}', 12)") for _ in range(12)]
        assert [contents(step.result()) for step in steps] == [["met"]] * 12
        Player(pool).say(r"print('\x1b[2Ja'), os.system('printf \"\\033]0;b\"')")
    assert capfd.readouterr() == ("", "\\x1b[2Ja\n\\x1b]0;b")


def test_many_episodes_share_few_workers_and_each_plays_as_it_would_alone(classes):
    async def play(seed):
        environment = classes.new()
        opening = await environment.reset([], GAME, seed)
        outcome = await environment.step(Action("os.getpid(), random.random(), random.seed(1)"))
        await environment.close()
        return opening.messages[0]["content"], eval(contents(outcome)[0]), outcome.reward

    played = [future.result(60) for future in [classes.run(play(seed)) for seed in range(200)]]
    assert len({pid for _, (pid, _, _), _ in played}) <= 3
    for seed, (opening, (_, drawn, _), moves) in enumerate(played):
        alone = random.Random(seed)
        assert (opening, drawn, moves) == (f"{random.Random(0).random()} {alone.random()}", alone.random(), 1)


@pytest.mark.parametrize(
    ("fault", "message"),
    [("os._exit(9)", "exit status 9"), pytest.param("swallow()", "env.timeout of 1 s", marks=pytest.mark.slow)],
)
def test_an_instance_that_dies_or_hangs_is_blamed_and_its_neighbour_keeps_its_state(classes, fault, message):
    player, neighbour = Player(classes, columns=GAME), Player(classes, columns=GAME)
    neighbour.say("signal.signal(signal.SIGALRM, signal.SIG_IGN)")  # It has the main thread.
    with pytest.raises(EnvironmentFailure, match=rf"Game\.step .*{message}") as failure:
        player.say(fault)
    assert not failure.value.blameless and neighbour.say("1").reward == 2
    assert (player.close(), neighbour.close()) == (None, 0)


@pytest.mark.parametrize("late", ["doze", pytest.param("meet", marks=pytest.mark.slow)])
def test_methods_run_together_and_one_that_is_late_leaves_the_instance_alive(classes, late):
    player = Player(classes, columns=DESK)
    assert "No answer" in player.ask(late)
    assert contents(player.act(call("meet"), call("meet"))) == ["met", "met"]
    with pytest.raises(EnvironmentFailure, match=r"`quit` ended its worker process"):
        player.ask("quit")
    player.close()


def test_a_worker_that_is_killed_from_outside_is_no_episodes_fault(classes):
    player = Player(classes, columns=GAME)
    idle = psutil.Process(int(say(player, "os.getpid()")))
    player.close()
    guard = idle.parent()
    idle.kill()
    wait_for(lambda: has_ended(guard))

    player = Player(classes, columns=GAME)
    worker = psutil.Process(int(say(player, "os.getpid()")))
    worker.parent().parent().send_signal(signal.SIGKILL)  # The fork server.
    wait_for(lambda: has_ended(worker))
    with pytest.raises(EnvironmentFailure) as failure:
        player.say("1")
    assert failure.value.blameless and player.close() is None
    later = Player(classes, columns=GAME)
    assert (say(later, "1"), later.close()) == ("1", 0)


def test_rewards_get_all_of_an_instance_that_can_be_copied(classes):
    player = Player(classes, columns=GAME)
    player.say("1")
    player.close()
    game = player.environment.instance.load()
    assert game.moves == 1 and game.lock.acquire()
    with pytest.raises(Failed, match=r"Game\.database.*env\.isolate=false") as failed:
        game.database.execute("select 1")
    assert failed.value.failure.blameless


def test_workers_do_not_share_a_file_that_the_import_opened_and_are_as_few_as_memory_allows(tmp_path, monkeypatch):
    source = """
        SOURCE = open(__file__, "rb", buffering=0)

        class Reader:
            def reset(self):
                return str(len(SOURCE.read())), {}

            def step(self, action): ...
    """
    file = write(tmp_path / "reader.py", source)
    with environments(path=f"{file}:Reader") as pool:
        assert [contents(Player(pool, []).opening) for _ in range(2)] == [[str(os.path.getsize(file))]] * 2

    monkeypatch.setattr("rlhf.envs.pool.MEMORY_SHARE", 1e-9)
    with environments(path=f"{UNRULY}:Game") as pool:
        player = Player(pool)
        waiting = pool.run(pool.new().reset(QUESTION, {}, 0))
        assert say(player, "time.sleep(0.2)") == "None" and not waiting.done()
        player.close()
        assert waiting.result(60).messages
