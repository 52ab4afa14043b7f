"""Environments as classes, in Gym's style and in TRL's."""

import copy
import random
import sqlite3
import sys
import threading
import time
from typing import ClassVar

import pytest

from rlhf.envs.base import EnvironmentFailure
from rlhf.errors import UserError
from tests.envs.playing import QUESTION, Player, call, contents, environments
from tests.envs.test_tools import SHORT, add


class Counter:
    """In TRL's style."""

    def __init__(self):
        self._database = sqlite3.connect(":memory:")  # It works only on the thread that made it.

    def reset(self, **row):
        self.row, self.count = row, 0
        self.target = random.randint(0, 10**9)
        row.get("notes", []).append("changed")
        return f" Reach {self.target}."

    def increment(self, step: int) -> int:
        """Counts up.

        Args:
            step: By how much.
        """
        self.count += self._database.execute("select ?", [step]).fetchone()[0]
        return self.count

    async def current(self) -> int:
        """Gives the count."""
        return self.count

    def doze(self):
        """Hangs."""
        while True:
            time.sleep(0.01)

    async def get_reward(self):
        return self.count / 10

    @property
    def broken(self):
        raise AssertionError("a property was evaluated")


class Guess:
    closed: ClassVar[list] = []

    def __init__(self, top=9):
        self.top = top

    def reset(self, seed=None, secret=None):
        random.seed(seed)
        self.secret = random.randint(0, self.top) if secret is None else secret
        return f"Guess up to {self.top}.", {}

    def step(self, action):
        is_right = action == str(self.secret)
        return f"Noise {random.random()}", float(is_right), is_right, False, {}

    def close(self):
        self.closed.append(self)


def test_a_trl_class_gets_the_row_and_its_task_reaches_the_prompt_but_not_the_data():
    messages, columns = copy.deepcopy(QUESTION), {"notes": [], "level": 2}
    with environments([add], Counter) as pool:
        player = Player(pool, messages, columns)
        assert [tool["function"]["name"] for tool in player.opening.tools] == ["add", "current", "doze", "increment"]
        assert contents(player.act(call("current"), call("increment", step=3))) == ["3", "3"]
        assert "not found" in player.ask("get_reward") and "not found" in player.ask("reset")
        assert player.say("Done.").terminated
        assert player.close() == 0.3 and pool.gives_rewards
    counter = player.environment.instance
    assert player.opening.messages == [{"role": "user", "content": f"Go. Reach {counter.target}."}]
    assert counter.row == {"prompt": QUESTION, "notes": ["changed"], "level": 2}
    assert (messages, columns) == (QUESTION, {"notes": [], "level": 2})


def test_episodes_have_their_own_instances_and_a_group_has_one_start():
    with environments(env=Counter) as pool:
        first, twin, other = (Player(pool, [], seed=seed) for seed in (2**62, 2**62, 1))
        assert first.opening == twin.opening != other.opening
        assert first.opening.messages[0]["content"].startswith(" Reach")
        assert [player.ask("increment", step=2) for player in (first, twin, first)] == ["2", "2", "4"]


def test_an_instance_is_reused_only_once_it_is_released_and_never_after_a_hang():
    def play(*calls):
        player = Player(pool)
        player.act(*calls)
        player.close()
        return player.environment, player.environment.instance

    with environments(env=Counter, timeout=SHORT) as pool:
        first, first_instance = play()
        assert play()[1] is not first_instance
        first.release()
        hung, hung_instance = play(call("doze"), call("current"))
        assert hung_instance is first_instance
        hung.release()
        assert play()[1] is not first_instance


def test_a_dictionary_of_classes_is_chosen_by_a_column():
    with environments(env={"count": Counter, "guess": lambda: Guess(top=5)}) as pool:
        counting = Player(pool, columns={"environment": "count"})
        counting.close()
        assert counting.environment.instance.row == {"prompt": QUESTION}
        guessing = Player(pool, columns={"environment": "guess"})
        assert (len(counting.opening.tools), guessing.opening.tools) == (3, [])
        with pytest.raises(EnvironmentFailure, match="'chess', and not one of: count, guess"):
            Player(pool, columns={"environment": "chess"})


def test_a_gym_class_gets_the_columns_that_it_names_and_the_text_of_each_turn():
    Guess.closed.clear()
    with environments([add], path=f"{__file__}:Guess", kwargs={"top": 3}, isolate=False) as pool:
        player = Player(pool, columns={"secret": 42, "other": 1})
        assert player.opening.messages == [*QUESTION, {"role": "user", "content": "Guess up to 3."}]
        assert player.ask("add", a=41) == "42"
        wrong, right = player.say("41"), player.say("42")
        assert [(one.reward, one.terminated) for one in (wrong, right)] == [(0, False), (1, True)]
        assert wrong.messages[0]["role"] == "user"
        player.close()
        game = player.environment.instance
        player.environment.release()
        assert game.closed == []
    assert game.closed == [game]


def test_a_game_that_seeds_the_global_generator_plays_as_it_would_alone():
    alone = Guess()
    alone.reset(seed=4)
    expected = [alone.step("")[0] for _ in range(2)]
    with environments(env=Guess) as pool:
        first, twin, other = (Player(pool, seed=seed) for seed in (4, 4, 5))
        said = [contents(player.say(""))[0] for player in (first, other, twin, twin, other, first)]
    assert [said[0], said[5]] == [said[2], said[3]] == expected


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        (lambda: 1 / 0, r"Faulty.step raised ZeroDivisionError: division by zero \(.*test_gym.py, line"),
        (lambda: sys.exit(1), "raised SystemExit"),
        (lambda: threading.Event().wait(2), "ran past env.timeout of 0.2 s"),
        (lambda: ("", 1, True, {}), r"must return \(observation, reward, terminated, truncated, info\)"),
        (lambda: ("", float("nan"), True, False, {}), "finite number"),
        (lambda: ("", "1", True, False, {}), "finite number"),
    ],
)
def test_a_game_that_fails_costs_its_episode_and_is_not_used_again(fault, message):
    class Faulty(Guess):
        def step(self, action):
            return fault() if action == "fail" else super().step(action)

    Guess.closed.clear()
    with environments(env=Faulty, timeout=SHORT) as pool:
        player, bystander = Player(pool), Player(pool)
        with pytest.raises(EnvironmentFailure, match=message):
            player.say("fail")
        assert player.close() is None
        (failed,) = Guess.closed
        for other in (bystander, Player(pool)):
            assert other.say("").reward == 0
            other.close()
            assert other.environment.instance is not failed


class Undocumented:
    def reset(self): ...

    def move(self, where): ...


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"env": Undocumented}, "`move` cannot be described"),
        ({"env": dict}, "dict needs a `reset` method"),
        ({"env": Guess()}, "must be a class"),
        ({"path": "rlhf.tasks.guess:Guess", "kwargs": {"bottom": 1}}, "unexpected keyword argument 'bottom'"),
        ({"path": __file__}, "names no class"),
        ({"path": f"{__file__}:Guess", "name": "gem:a"}, "Set one of them to null"),
        ({"kwargs": {"top": 1}}, "neither is set"),
        ({"name": "gym:CartPole"}, "must be gem:<id> or textarena:<id>"),
    ],
)
def test_what_is_no_environment_is_refused_at_the_start(arguments, message):
    with pytest.raises(UserError, match=message):
        environments(**arguments)
