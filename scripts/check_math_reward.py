"""Checks the `math` reward against other people's answers.

python -m scripts.check_math_reward FILE...       GSM8K, MATH-500, Minerva, ASDiv, OlympiadBench or DAPO-Math, as JSONL
python -m scripts.check_math_reward Math-Verify   a clone of huggingface/Math-Verify: the cases of its own tests

Each reference meets its own answer, written as models write, and that answer changed in ways that matter.
"""

import argparse
import ast
import itertools
import json
import math
import random
import re
import sys
from collections import Counter
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

from rlhf.config.schema.rewards import MathSource, RewardSource, ScoreConfig
from rlhf.rewards.base import excerpt
from rlhf.rewards.manager import RewardManager
from rlhf.types import Completion, Episode, Group, Prompt


class Case(NamedTuple):
    kind: str
    place: str
    reference: object
    completion: str
    expected: float
    question: str = ""


Rewrite = tuple[str, str | Callable[[re.Match[str]], str]]

# From a data set's spelling to a model's. Each keeps the meaning.
RESPELLINGS: list[Rewrite] = [
    (r"(?<!\\)\$|\\left(?![a-z])|\\right(?![a-z])|\\! ?|\\quad|\.$", ""),
    (r"^(-?[\d.]+)e(-?\d+)$", r"\1 \\times 10^{\2}"),
    (r"^([\d.]+) +\( ?([a-zA-Z].*)\)$", r"\1 \\text{ \2}"),
    (r"^(-?)\(?(\d+)\.?/(\d+)\)?$", r"\1\\frac{\2}{\3}"),
    (r"^([A-Z][a-z]+(?:[ .']+\w+)*)$", r"\\text{\1}"),
    (r"(?<=\d) ([ap]\.m)$", r" \\text{ \1.}"),
    (r"^\d{4,}$", lambda match: f"{int(match[0]):,}".replace(",", "{,}")),
    (r"np\.", r"\\"),
    (r"\\exp\{([^{}]*)\}", lambda match: "e^{" + match[1].replace("*", "") + "}"),
    (r"\^\{\\prime\}", "'"),
    (r"(?<!\\)%", r"\\%"),
    (r"\\frac(?=\{)", r"\\dfrac"),
    (r"(?<=[_^])\{(\w)\}(?!\w)", r"\1"),
    (r"(?<![_^]\d)(?<=\d) (?=[a-zA-Z]\b|\\sqrt|\\pi)", ""),
    (r"(?<=[\w})])([+=])(?=\S)", r" \1 "),
    (r"(?<=[\d)}]),(?!\d{3}\b)(?=\S)", ", "),
]

# Each makes a right answer wrong, where it applies.
CHANGES: list[Rewrite] = [
    (r"^(\D*)(\d)", lambda match: f"{match[1]}{int(match[2]) % 9 + 1}"),  # The first digit,
    (r"(\d)(\D*)$", lambda match: f"{int(match[1]) % 9 + 1}{match[2]}"),  # and the last.
    (r"^(?=[\d.]*[1-9])", "\u2013"),  # A minus, as an en dash.
    (r"^((?=.*[1-9])[\d.{,}]+)(?= \\text|$)", r"\1 \\text{ million}"),
    (r"^\\dfrac\{(\w+)\}\{(\w+)\}$", r"\\dfrac{\2}{\1}"),
    (r"^(\d+):(\d+)$", r"\2:\1"),
    (r"^\((-?\d+), (-?\d+)\)$", r"(\2, \1)"),
    (r"^\\text\{(\w)(\w)(?=\w)", r"\\text{\2\1"),
]


def bare_answer(reference: object) -> str:
    """Written without the reward's own code, so that a fault in that cannot hide."""
    text = str(reference[0] if isinstance(reference, list) else reference)
    _, is_boxed, rest = text.rpartition("\\boxed{")
    if not is_boxed:
        return text.rpartition("#### ")[2]
    depths = itertools.accumulate((character == "{") - (character == "}") for character in rest)
    return rest[: list(depths).index(-1)]


def as_a_model_writes(answer: str) -> str:
    for pattern, replacement in RESPELLINGS:
        answer = re.sub(pattern, replacement, answer.strip())
    return answer


def in_a_sentence(answer: str) -> str:
    without_latex = re.sub(r" ?\\text\{([^{}]*)\}", r"\1", answer).replace("{,}", ",")
    is_a_formula = re.search(r"[\\_^]", without_latex)
    written = f"${answer}$" if is_a_formula else without_latex
    return f"That takes 2 steps. So the answer is {written}."


def in_a_box(answer: str) -> str:
    return f"That takes 2 steps.\n\\[\n\\boxed{{{answer}}}\n\\]"


def data_set_cases(file: Path, most_rows: int | None) -> Iterator[Case]:
    lines = list(enumerate(file.read_bytes().splitlines(), start=1))
    if most_rows and most_rows < len(lines):
        lines = sorted(random.Random(0).sample(lines, most_rows))
    for number, line in lines:
        place = f"line {number}"
        row = json.loads(line)
        question = row.get("question") or row.get("problem") or ""
        if "response" in row:  # A model's own solutions, with the verdicts of Qwen2.5-Math's grader.
            for completion, is_right in zip(row["response"], row["score"], strict=True):
                kind = "graded right" if is_right else "graded wrong"
                yield Case(kind, place, row["solution"], completion, is_right, question)
            continue

        reference = next(row[name] for name in ("final_answer", "answer", "label", "solution") if name in row)
        right = as_a_model_writes(bare_answer(reference))
        yield Case("boxed", place, reference, in_a_box(right), 1, question)
        yield Case("in a sentence", place, reference, in_a_sentence(right), 1, question)
        if with_unit := re.fullmatch(r"([\d.]+) \\text\{ [a-zA-Z .-]+\}", right):
            yield Case("without its unit", place, reference, in_a_box(with_unit[1]), 1, question)
        changed = {re.sub(pattern, replacement, right) for pattern, replacement in CHANGES} - {right}
        for wrong in sorted(changed):
            yield Case("changed, boxed", place, reference, in_a_box(wrong), 0, question)
            yield Case("changed, in a sentence", place, reference, in_a_sentence(wrong), 0, question)


def math_verify_cases(clone: Path) -> Iterator[Case]:
    """Every parametrised case with a reference and a prediction. Its options, such as a precision, are ignored."""
    for file in sorted(clone.glob("tests/test_*.py")):
        for node in ast.walk(ast.parse(file.read_bytes())):
            match node:
                case ast.Call(
                    func=ast.Attribute(attr="parametrize"), args=[ast.Constant(str(header)), ast.List(entries)]
                ) if "gold" in header:
                    names = header.replace(" ", "").replace("result", "expected").split(",")
                    for entry in entries:
                        # One case computes its reference, so literal_eval would not do.
                        values = eval(ast.unparse(entry), {"math": math})
                        fields = dict(zip(names, values, strict=True))
                        place = f"{file.name}:{entry.lineno}"
                        yield Case("its tests", place, fields["gold"], fields["pred"], fields["expected"])


def score(cases: list[Case]) -> list[float | None]:
    sources: dict[str, RewardSource] = {"math": MathSource(timeout=30)}  # A busy machine must not change the counts.
    with RewardManager(
        sources, ScoreConfig(), max_new_tokens=1, total_steps=1, columns=["answer"], tokenizer=None, runtime=None
    ) as rewards:
        scoring = rewards.begin(1)
        for draw, case in enumerate(cases):
            prompt = Prompt(case.question, case.question, "", [], {"answer": case.reference})
            scoring.add(Group(draw, prompt, [Episode.of(prompt, Completion([0], [0.0], 0.0, "stop", case.completion))]))
        return [scores[0].total for scores in scoring.result().values()]


def report(source: Path, cases: list[Case]) -> bool:
    """Prints each case that gets another score than it should, and the counts. Says whether there was none."""
    agreed: Counter[str] = Counter()
    for case, total in zip(cases, score(cases), strict=True):
        if total == case.expected:
            agreed[case.kind] += 1
        else:
            completion, reference = excerpt(case.completion, 160), excerpt(case.reference, 120)
            print(f"{case.place}, {case.kind}: {completion} scores {total} against {reference}")
    for kind, count in Counter(case.kind for case in cases).items():
        print(f"{source.name}, {kind}: {agreed[kind]} of {count} get the expected score.")
    return agreed.total() == len(cases)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("sources", type=Path, nargs="+", help="JSONL files, or the folder of math-verify's repository")
    parser.add_argument("--rows", type=int, help="check a seeded sample of this many rows of each file")
    arguments = parser.parse_args()
    all_agree = True
    for source in arguments.sources:
        cases = list(math_verify_cases(source) if source.is_dir() else data_set_cases(source, arguments.rows))
        if not cases:
            parser.error(f"{source} holds no cases.")
        all_agree &= report(source, cases)
    return int(not all_agree)


if __name__ == "__main__":
    sys.exit(main())
