"""The rows of the study's tasks. Each task has three splits, and no prompt is in two of them."""

from collections.abc import Callable
from itertools import accumulate
from random import Random

from rlhf.runtime.seeds import derive_seed
from rlhf.tasks.ifeval import prompts as ifeval
from rlhf.tasks.ifeval.kinds import short_name
from rlhf.types import Row

Splits = dict[str, list[Row]]
"""`train`, `validation` for choosing settings, and `test` for reporting."""

HELD_OUT = 256

LONG_KINDS = ("repeat_prompt", "response_language", "multiple_sections", "nth_paragraph_first_word")
MOST_ASKED = {"num_words": 30, "num_sentences": 3, "num_paragraphs": 2, "num_bullets": 3, "num_placeholders": 3}


def instructions() -> Splits:
    """The prompts of `task=ifeval` that have one instruction, which a short answer can follow."""

    def fits(row: Row) -> bool:
        kind, *others = map(short_name, row["instruction_id_list"])
        return not others and kind not in LONG_KINDS and _asks_little(row["kwargs"][0])

    held_out = list(filter(fits, ifeval.validation_rows(count=2500)))
    validation, test = ([row for row in held_out if derive_seed(row["origin"]) % 2 == half] for half in (0, 1))
    train = list(filter(fits, ifeval.training_rows()))
    return {"train": train, "validation": validation[:HELD_OUT], "test": test[:HELD_OUT]}


def _asks_little(arguments: Row) -> bool:
    is_a_limit = arguments.get("relation") == "less than"
    return is_a_limit or all(arguments.get(name, 0) <= most for name, most in MOST_ASKED.items())


def chains(seed: int = 0) -> Splits:
    """Sums such as 3 + 5 - 2. The level is the number of operations, and the solution has a line for each."""
    examples = [_chain([4, 3, -2]), _chain([9, -5, 8, 6, -7])]
    history = [
        {"role": role, "content": example[column]}
        for example in examples
        for role, column in (("user", "prompt"), ("assistant", "solution"))
    ]

    def draw(random: Random) -> Row | None:
        level = random.choice(range(2, 7))
        while True:
            terms = [random.randint(1, 9) * random.choice([1, 1, -1]) for _ in range(level + 1)]
            *totals, answer = accumulate(terms)
            if min(*totals, answer) >= 0 and answer not in (*totals, *map(abs, terms)):  # Or a hint would show it.
                row = _chain(terms)
                return None if row in examples else row | {"history": history}

    return _splits(draw, train=4000, seed=seed)


def _chain(terms: list[int]) -> Row:
    totals = list(accumulate(terms))
    operations = [f"{'+' if term > 0 else '-'} {abs(term)}" for term in terms[1:]]
    lines = [f"{totals[place]} {operation} = {totals[place + 1]}" for place, operation in enumerate(operations)]
    return {
        "prompt": f"Work out {terms[0]} {' '.join(operations)}, one step on each line.",
        "answer": str(totals[-1]),
        "solution": "\n".join(lines),
        "level": len(operations),
    }


def quiz() -> Splits:
    """A fixed set of questions about numbers, from those that the model can answer to those that it never will."""

    def draw(random: Random) -> Row:
        digits = random.randint(1, 4)
        numbers = random.sample(range(10 ** (digits - 1), 10**digits), 5)
        (a, b), listed = sorted(numbers[:2], reverse=True), ", ".join(map(str, numbers))
        small = random.randint(2, 9)
        series = ", ".join(str(a + small * place) for place in range(4))
        questions = {
            "sum": (f"What is {a} + {b}?", a + b),
            "difference": (f"What is {a} - {b}?", a - b),
            "multiple": (f"What is {a} * {small}?", a * small),
            "product": (f"What is {a} * {b}?", a * b),
            "quotient": (f"What is {a * small} / {small}?", a),
            "series": (f"Which number comes next: {series}?", a + 4 * small),
            "successor": (f"Which number comes just after {a}?", a + 1),
            "largest": (f"Which is the largest of {listed}?", max(numbers)),
            "smallest": (f"Which is the smallest of {listed}?", min(numbers)),
            "second": (f"Which is the second number in the list {listed}?", numbers[1]),
            "total": (f"What is the sum of {listed}?", sum(numbers)),
        }
        kind = random.choice(list(questions))
        prompt, answer = questions[kind]
        return {"prompt": prompt, "answer": str(answer), "kind": kind, "level": digits}

    return _splits(draw, train=400, seed=0)


def short_quiz() -> Splits:
    """So few rows that a run passes over them three times."""
    splits = quiz()
    return splits | {"train": splits["train"][:96]}


def _splits(draw: Callable[[Random], Row | None], train: int, seed: int) -> Splits:
    random = Random(seed)
    by_prompt: dict[str, Row] = {}
    while len(by_prompt) < train + 2 * HELD_OUT:
        if row := draw(random):
            by_prompt[row["prompt"]] = row
    rows = list(by_prompt.values())
    random.shuffle(rows)  # The easy ones run out first.
    return {"validation": rows[:HELD_OUT], "test": rows[HELD_OUT : 2 * HELD_OUT], "train": rows[2 * HELD_OUT :]}
