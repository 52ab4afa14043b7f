"""Checks the `math` reward against other people's answers.

python scripts/check_math_reward.py test.jsonl    GSM8K: each solution scores 1, and 0 with its last number changed
python scripts/check_math_reward.py Math-Verify   a clone of huggingface/Math-Verify: the cases of its own tests
"""

import argparse
import ast
import json
import math
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from rlhf.config.rewards import MathSource, RewardSource, ScoreConfig
from rlhf.rewards.combine import Rewards
from rlhf.rewards.scorer import excerpt
from rlhf.types import Completion, Episode, Group, Prompt


class Case(NamedTuple):
    place: str
    reference: str
    completion: str
    expected: float


def gsm8k_cases(file: Path) -> Iterator[Case]:
    for number, line in enumerate(file.read_bytes().splitlines(), start=1):
        solution = json.loads(line)["answer"]
        working, _, answer = solution.rpartition("#### ")
        changed = f"{working}#### {int(answer.replace(',', '')) + 1}"
        yield Case(f"line {number}", solution, solution, 1)
        yield Case(f"line {number}, changed", solution, changed, 0)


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
                        yield Case(f"{file.name}:{entry.lineno}", fields["gold"], fields["pred"], fields["expected"])


def score(cases: list[Case]) -> list[float | None]:
    sources: dict[str, RewardSource] = {"math": MathSource()}
    with Rewards(
        sources, ScoreConfig(), max_new_tokens=1, total_steps=1, columns=["answer"], tokenizer=None, runtime=None
    ) as rewards:
        scoring = rewards.begin(1)
        for draw, case in enumerate(cases):
            prompt = Prompt("", "", "", [], {"answer": case.reference})
            scoring.add(Group(draw, prompt, [Episode.of(prompt, Completion([0], [0.0], 0.0, "stop", case.completion))]))
        return [scores[0].total for scores in scoring.result().values()]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("source", type=Path, help="GSM8K as JSONL, or the folder of math-verify's repository")
    source = parser.parse_args().source
    cases = list(math_verify_cases(source) if source.is_dir() else gsm8k_cases(source))
    if not cases:
        parser.error(f"{source} holds no cases.")

    differences = [(case, total) for case, total in zip(cases, score(cases), strict=True) if total != case.expected]
    for case, total in differences:
        print(f"{case.place}: {excerpt(case.completion, 120)} scores {total} against {excerpt(case.reference, 120)}")
    print(f"{len(cases) - len(differences)} of {len(cases)} cases get the expected score.")
    return int(bool(differences))


if __name__ == "__main__":
    sys.exit(main())
