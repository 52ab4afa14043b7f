"""The built-in tasks with a tool and with a game."""

import json
import re

import pytest

from rlhf.cli.main import main
from rlhf.data.readers.builtin import BUILTIN
from rlhf.tasks.calculator import calculator
from rlhf.tasks.guess import Guess
from tests.support.tiny import save_tiny


@pytest.mark.parametrize(
    ("expression", "result"), [("347 * 829", "287663"), (" -(2 - 5) / 2", "1.5"), ("0.1 + 0.2", "0.3"), (7, "7")]
)
def test_the_calculator_is_exact(expression, result):
    assert calculator(expression) == result


@pytest.mark.parametrize("expression", ["len('a')", "9 ** 9 ** 9", "'a' * 3", "1 / 0", "2 times 3", "", "1+" * 200])
def test_the_calculator_does_nothing_but_arithmetic(expression):
    with pytest.raises(ValueError):
        calculator(expression)


def test_each_calculation_has_its_answer():
    for row in BUILTIN["calculator"]() + BUILTIN["calculator-eval"]():
        text = row["prompt"]
        a, b = map(int, re.findall(r"\d+", text))
        if re.search("Add|sum", text):
            expected = a + b
        elif re.search("minus|Subtract", text):
            expected = a - b if "minus" in text else b - a
        else:
            expected = a * b
        assert row["answer"] == str(expected)


@pytest.mark.parametrize("task", ["calculator", "guess"])
def test_no_held_out_prompt_is_trained_on(task):
    train, held_out = ({row["prompt"] for row in BUILTIN[name]()} for name in (task, f"{task}-eval"))
    assert held_out and not train & held_out


def play(secret, *replies):
    game = Guess()
    game.reset(secret)
    return [game.step(reply)[:3] for reply in replies]


def test_the_game_gives_hints_and_three_guesses():
    assert play(5, "4", "It is 6.", "5") == [("Higher.", 0, False), ("Lower.", 0, False), ("Right.", 1, True)]
    assert play(5, "No.", "1 2 3 4 5", "55") == [
        ("Say a number.", 0, False),
        ("Higher.", 0, False),
        ("Lower.", 0, True),
    ]


@pytest.mark.parametrize(("task", "turns"), [("calculator", 1), ("guess", 2)])
def test_a_task_trains(task, turns, tmp_path, no_report):
    model = save_tiny(tmp_path / "model", chat=True, max_position_embeddings=2048)
    small = ["train.steps=1", "data.eval=null", "rollout.prompts_per_step=1", "rollout.max_new_tokens=2"]
    small += [f"data.train=builtin:{task}-eval"]  # It has fewer rows to check.
    assert main(["train", f"task={task}", f"model.name={model}", f"run.dir={tmp_path}/run", *small]) == 0
    records = [json.loads(line) for line in (tmp_path / "run/rollouts/step-000001.jsonl").read_text().splitlines()]
    assert max(record["turns"] for record in records) >= turns
    assert all(record["score"] in (0, 1) and record["finish_reason"] != "env_error" for record in records)
