from statistics import fmean

import pytest

from rlhf.errors import UserError
from rlhf.rollout.curriculum.base import Choice
from rlhf.rollout.curriculum.solutions import cuts
from tests.training.marks import slow

SOLUTION = "".join(f"step {letter}\n" for letter in "abcdef") + "#### 7"
ROWS = [{"prompt": f"q{number}", "kind": number % 2, "solution": SOLUTION, "answer": "7"} for number in range(600)]
HINTED = {"curriculum__hint_column": "solution"}


@pytest.mark.parametrize(
    ("solution", "answer", "longest"),
    [
        ("3 + 5 = 8\n8 * 2 = 16\n16 - 4 = 12\n#### 12", 12, "3 + 5 = 8\n8 * 2 = 16\n"),
        ("Add.\n\nThat is 1,200.00 in all.\nSo much.\nDone", "1200", "Add.\n\n"),
        ("Halve it.\nWe get 1/2.\nSo much.\nDone", 0.5, "Halve it.\n"),
        ("Take 120.\nIt falls by 12.\nSo much.\nDone", "-12", "Take 120.\n"),
        ("It is in France.\nThat is PARIS.\nYes.\nDone", ["Paris"], "It is in France.\n"),
        ("Take a look.\nSo A fits.\nYes.\nDone", "A", "Take a look.\n"),
        ("Factor it.\nSo $\\boxed{x+1}$.\nYes.\nDone", "1+x", "Factor it.\n"),
        (
            "Half of 48 is 24.\n48+24 = 72\nYes\n#### 72",
            "Half of 48 is 24.\n48+24 = 72\nYes\n#### 72",
            "Half of 48 is 24.\n",
        ),
        ("3 + 5 = 8\n8 - 2 = 6\nSo 6", "3 + 5 = 8\n8 - 2 = 6\nSo 6", "3 + 5 = 8\n"),
        ("3 + 5 = 8\n8 - 2 = 6\nSo 6", None, "3 + 5 = 8\n"),
        ("Think first. Then say seven.", "7", "Think first."),
        ("3 + 4 = 7", "7", "3 + 4 ="),
        ("先算加法\uff0c得到12。所以是12", "12", "先算加法\uff0c"),
        ("<think>\nHmm so.\n</think>\nWell.\nSeven", "7", "<think>\nHmm so.\n"),
        ("Look it up.\n<tool_call>\n{}\n</tool_call>", None, "Look it up.\n"),
        ("Sort them.\n```python\ndef f(x):\n    return sorted(x)\n```", None, "Sort them.\n"),
        ("7 is right\nsince\nit is", "7", ""),
        ("Seven it is", "7", ""),
    ],
)
def test_a_hint_ends_before_the_answer_in_any_form(solution, answer, longest):
    assert solution[: max(cuts(solution, answer), default=0)] == longest


def test_it_is_cut_at_words_only_in_the_first_line():
    assert ["a b c\nd e\nf"[:cut] for cut in cuts("a b c\nd e\nf", None)] == ["a", "a b", "a b c\n", "a b c\nd e\n"]


def chance_with(skill):
    """Each step that is left to the model has to be right."""
    return lambda _, hint: skill ** (7 - hint.count("\n"))


@pytest.mark.parametrize(("lag", "group_size"), [(0, 8), slow(2, 8), slow(0, 1)])
def test_hints_grow_until_groups_pass_and_vanish_as_the_model_learns(simulation, lag, group_size):
    run = simulation(ROWS, **HINTED, rollout__lag=lag)
    first = run.run(14, chance_with(0.4), group_size)
    assert not any(result.hint for result in first[:12])
    hinted = [result for result in first[-60:] if result.hint]
    assert 45 <= len(hinted) < 60 and fmean(fmean(result.scores) for result in hinted) > 0.2  # Unaided it is 0.002.
    assert 0.4 < run.metrics[-1]["curriculum/hint_share"] < 0.9

    run.run(10 * (lag + 1), chance_with(1), group_size)
    assert run.metrics[-1] == {"curriculum/hint_share": 0, "curriculum/hinted": 0, "curriculum/unhinted_reward": 1}


def test_only_the_pool_that_needs_hints_gets_them(simulation):
    run = simulation(ROWS, **HINTED, curriculum__by="kind")
    results = run.run(20, lambda row, hint: chance_with(0.4 if row["kind"] else 0.95)(row, hint))[-96:]
    easy, hard = (fmean(bool(one.hint) for one in results if one.row % 2 == kind) for kind in (0, 1))
    assert easy < 0.15 and hard > 0.7


def test_a_hint_is_text_and_takes_only_the_room_that_is_left(simulation):
    run = simulation([{"prompt": "q"}], data__max_prompt_tokens=12)
    tokenizer, bare = run.prompts.tokenizer, run.chooser.prompt(Choice(0))
    prompt = run.chooser.prompt(Choice(0, tokenizer.eos_token * 3))
    assert len(prompt.ids) == 12 and prompt.text == bare.text + prompt.hint == tokenizer.decode(prompt.ids)
    assert tokenizer.eos_token_id not in prompt.ids[len(bare.ids) :]


def test_rewards_learn_only_that_a_hint_has_opened_a_thought(simulation):
    chooser = simulation([{"prompt": "q"}]).chooser
    openings = [chooser.prompt(Choice(0, hint)).opening for hint in ("So", "<think>\nSo", "<think>So</think>")]
    assert openings == ["", "<think>\n", ""]


def test_a_column_of_bare_answers_is_refused(simulation):
    with pytest.raises(UserError, match="hint_column=answer: no hint can be cut"):
        simulation(ROWS[:5], curriculum__hint_column="answer")


def test_a_reward_that_needs_the_whole_reply_is_refused(simulation):
    rows = [row | {"instruction_id_list": ["punctuation:no_comma"], "kwargs": [{}]} for row in ROWS[:5]]
    with pytest.raises(UserError, match=r"reward\.instructions checks a whole reply"):
        simulation(rows, **HINTED, reward__instructions__weight=1)
    assert simulation(rows, **HINTED, reward__instructions__weight=1, reward__math__weight=1).chooser.hints


@pytest.mark.parametrize("steps", [["Add.", "Halve.", "So 7"], "['Add.', 'Halve.', 'So 7']"])
def test_a_list_of_steps_has_a_line_for_each(simulation, steps):
    hints = simulation([ROWS[0] | {"solution": steps}], **HINTED).chooser.hints
    assert hints.example().hint == "Add.\nHalve.\n"
