"""reasoning-gym's problems as data, and its scorers as a reward."""

import pytest
import reasoning_gym

from rlhf.data.readers.reasoning_gym import _rows, generate
from rlhf.errors import UserError
from rlhf.rewards.reasoning_gym import EVALUATED_AS_PYTHON, EVALUATED_BY_SYMPY, score


def scores(row, *answers):
    return score([f"So: <answer>{answer}</answer>" for answer in answers], [row["reasoning_gym"]] * len(answers))


def test_rows_are_the_librarys_and_held_out_ones_are_others():
    source = "reasoning_gym:chain_sum:size=20:min_terms=5:max_terms=5"
    train, held_out = _rows("data.train", source), _rows("data.eval", source)
    entries = reasoning_gym.create_dataset("chain_sum", size=20, seed=0, min_terms=5, max_terms=5)
    for row, entry in zip(train, entries, strict=True):
        assert row["prompt"].startswith(entry["question"]) and row["answer"] == entry["answer"]
    assert not {row["prompt"] for row in train} & {row["prompt"] for row in held_out}

    row = train[0]
    assert scores(row, row["answer"], "none", f"1</answer> no, <answer> {row['answer']} ") == [1, 0, 1]
    assert score([row["answer"], "from another source"], [row["reasoning_gym"], None]) == [0, None]
    assert score([f"<think>Is it <answer>{row['answer']}</answer>?"], [row["reasoning_gym"]]) == [0]


@pytest.mark.slow
def test_every_process_gets_the_same_problems(monkeypatch):
    """This set iterates over a Python set of strings."""
    rows = []
    for seed in "12":
        monkeypatch.setenv("PYTHONHASHSEED", seed)
        rows.append(generate("data.train", "reasoning_gym:ransom_note:size=8"))
    assert rows[0] == rows[1]


@pytest.mark.parametrize("name", [*EVALUATED_AS_PYTHON, *EVALUATED_BY_SYMPY])
def test_a_scorer_that_evaluates_answers_takes_the_right_one_and_runs_no_code(name, tmp_path):
    (row,) = _rows("data.train", f"reasoning_gym:{name}:size=1")
    assert scores(row, row["answer"], f"open('{tmp_path / 'ran'}', 'w').close()") == [1, 0]
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("source", "message"),
    [("chain_summ", "The nearest are: chain_sum"), ("chain_sum:terms=3", "'terms'.* It has: min_terms")],
)
def test_mistakes_are_named(source, message):
    with pytest.raises(UserError, match=message):
        _rows("data.train", f"reasoning_gym:{source}")
