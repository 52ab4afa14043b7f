"""Plain and async functions as tools, and all that can go wrong with one."""

import asyncio
import functools
import gc
import random
import sys
import threading
import time

import numpy as np
import pytest
from transformers.utils import get_json_schema

from rlhf.errors import UserError
from tests.envs.playing import QUESTION, Player, call, contents, environments, write

SHORT = 0.2


def add(a: int, b: int = 1) -> int:
    """Adds.

    Args:
        a: One number.
        b: Another.
    """
    return a + b


def tool(function, name="f"):
    function.__name__, function.__doc__ = name, "A tool."
    return function


def as_async(function):
    async def wrapper():
        return function()

    return wrapper


def test_a_call_gets_its_result_and_a_turn_without_one_ends_the_episode():
    with environments([add]) as pool:
        player = Player(pool)
        assert (player.opening.messages, player.opening.tools) == (QUESTION, [get_json_schema(add)])
        assert pool.tools == player.opening.tools and not pool.gives_rewards
        outcome = player.act(call("add", a=2, b=3), call("add", a=5) | {"id": "7"})
        assert outcome.messages == [
            {"role": "tool", "name": "add", "content": "5"},
            {"role": "tool", "name": "add", "content": "6", "tool_call_id": "7"},
        ]
        assert (outcome.tool_calls, outcome.tool_errors, outcome.terminated) == (2, 0, False)
        assert player.say("It is 5.").terminated
        assert player.close() is None


def test_plain_tools_run_in_order_and_async_ones_together():
    order, meeting = [], asyncio.Barrier(2)

    async def meet():
        await meeting.wait()
        return "met"

    slow = tool(lambda: time.sleep(0.05) or order.append("slow"), "slow")
    quick = tool(lambda: order.append("quick"), "quick")
    with environments([tool(meet, "meet"), slow, quick], timeout=5) as pool:
        outcome = Player(pool).act(call("meet"), call("slow"), call("meet"), call("quick"))
    assert contents(outcome) == ["met", "None", "met", "None"]
    assert order == ["slow", "quick"]


@pytest.mark.parametrize(("concurrency", "errors"), [(None, 0), (2, 3)])
def test_episodes_wait_for_their_tools_side_by_side_up_to_the_limit(concurrency, errors):
    meeting = threading.Barrier(3, timeout=SHORT if concurrency else 20)
    with environments([tool(lambda: meeting.wait())], concurrency=concurrency) as pool:
        steps = [Player(pool).start(call("f")) for _ in range(3)]
        assert sum(step.result().tool_errors for step in steps) == errors


class Unprintable:
    def __str__(self):
        raise ValueError("no text")


def raising(error):
    def function():
        raise error

    return function


@pytest.mark.parametrize("style", [lambda function: function, as_async], ids=["plain", "async"])
@pytest.mark.parametrize(
    ("function", "error"),
    [
        (raising(ValueError("no such city")), "no such city"),
        (raising(TimeoutError()), "TimeoutError"),
        (raising(asyncio.CancelledError()), "CancelledError"),
        (raising(KeyboardInterrupt()), "KeyboardInterrupt"),
        (lambda: sys.exit(3), "SystemExit: 3"),
        (lambda: Unprintable(), "no text"),
    ],
)
def test_whatever_a_tool_raises_is_its_result_and_is_shown_once(function, error, style, caplog):
    with environments([tool(style(function)), add]) as pool:
        player = Player(pool)
        outcome = player.act(call("f"), call("f"), call("add", a=1))
        assert (outcome.tool_calls, outcome.tool_errors, outcome.terminated) == (3, 2, False)
        assert contents(outcome)[0].startswith("{'error': ") and error in contents(outcome)[0]
        assert contents(outcome)[2] == "2"
    assert caplog.text.count("The tool `f` raised") == 1 and "test_tools.py, line" in caplog.text


def test_bad_calls_are_answered_and_counted():
    calls = [call("subtract"), call("__class__"), call("add"), call("add", a=1, c=2)]
    with environments([add]) as pool:
        outcome = Player(pool).act(*calls, malformed=["it is not closed"])
    assert (outcome.tool_calls, outcome.tool_errors, outcome.terminated) == (5, 5, False)
    expected = ["The tools are: add", "not found", "missing 1 required", "'c'", "it is not closed"]
    assert [part in content for part, content in zip(expected, contents(outcome), strict=True)] == [True] * 5


@pytest.mark.parametrize(
    ("result", "text"),
    [
        pytest.param("x" * 5_000_000, "x" * 64, id="megabytes"),
        ("half \ud83d", "half ?"),
        ([{"type": "text", "text": "a"}, {"type": "image", "image": None}], "a\n[image left out]"),
        ([1, 2], "[1, 2]"),
    ],
    ids=ascii,
)
def test_a_result_becomes_text_that_a_tokenizer_can_take(result, text):
    with environments([tool(lambda: result)], max_observation_tokens=2) as pool:
        assert Player(pool).ask("f") == text


@pytest.mark.parametrize("style", [lambda function: function, as_async], ids=["plain", "async"])
def test_an_endless_loop_is_given_up_and_ended(style):
    ended = threading.Event()

    def spin():
        try:
            while True:
                time.sleep(0.001)
        finally:
            ended.set()

    with environments([tool(style(spin)), tool(style(lambda: "fine"), "g")], timeout=SHORT) as pool:
        player = Player(pool)
        assert "No answer within 0.2 seconds" in player.ask("f")
        assert ended.wait(20)
        assert player.ask("g") == "fine"


def test_an_async_tool_that_never_answers_is_cancelled_quietly(caplog):
    async def doze():
        await asyncio.sleep(600)

    with environments([tool(doze)], timeout=SHORT) as pool:
        assert "No answer" in Player(pool).ask("f")
    gc.collect()
    assert [record.name for record in caplog.records] == ["rlhf.envs.tools"]


def test_nothing_that_hangs_is_on_a_thread_that_python_would_wait_for():
    over, threads = threading.Event(), []

    def hang():
        threads.append(threading.current_thread())
        over.wait()

    async def hang_on_a_thread():
        await asyncio.to_thread(hang)

    tools = [tool(hang), tool(hang_on_a_thread, "g"), tool(as_async(hang), "h")]
    try:
        with environments(tools, timeout=600) as pool:
            for count, name in enumerate("fgh", 1):
                Player(pool).start(call(name))
                while len(threads) < count:
                    time.sleep(0.01)
        joined_at_exit = sys.modules["concurrent.futures.thread"]._threads_queues
        assert [thread.is_alive() and thread.daemon and thread not in joined_at_exit for thread in threads] == [
            True
        ] * 3
    finally:
        over.set()


def test_each_episode_has_its_own_global_generators_and_the_callers_are_left_alone():
    draw = tool(lambda: (random.random(), np.random.rand()))
    before = (random.random, np.random.rand, random.getstate())
    with environments([draw]) as pool:
        first, twin, other = (Player(pool, seed=seed) for seed in (5, 5, 6))
        draws = [player.ask("f") for player in (first, other, twin, first, twin)]
    python, numpy = random.Random(5), np.random.RandomState(5)
    one, two = (str((python.random(), numpy.rand())) for _ in range(2))
    assert [draws[0], *draws[2:]] == [one, one, two, two] and draws[1] != one
    assert (random.random, np.random.rand, random.getstate()) == before


def test_a_file_gives_its_own_public_functions_in_order(tmp_path):
    source = '''
        import functools
        from os.path import join

        def b():
            """B."""

        @functools.cache
        def a():
            """A."""

        def _helper(): ...

        class Thing: ...
    '''
    file = write(tmp_path / "tools.py", source)
    with environments([file, f"{file}:a", add], isolate=False) as pool:
        assert [schema["function"]["name"] for schema in pool.tools] == ["b", "a", "add"]


@pytest.mark.parametrize(
    ("tools", "message"),
    [
        ([lambda a: a], "needs a docstring"),
        ([add, tool(lambda: 1, "add")], "are called `add`"),
        ([Unprintable], "goes in env.path"),
        ([functools.partial(add, 1)], "is no function"),
        (["missing.py"], "there is no file missing.py"),
        (["add"], "names no function"),
    ],
)
def test_what_is_no_tool_is_refused_at_the_start(tools, message):
    original = random.random
    with pytest.raises(UserError, match=message):
        environments(tools)
    assert random.random is original
