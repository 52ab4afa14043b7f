"""Checks the `math` reward on GSM8K: 1 for each reference solution, and 0 once its final number is changed.

python scripts/check_math_reward.py test.jsonl
"""

import argparse
import json
import sys
from pathlib import Path

from rlhf.config.rewards import MathSource, RewardSource, ScoreConfig
from rlhf.rewards.combine import Rewards
from rlhf.types import Completion, Group, Prompt


def with_final_number_changed(solution: str) -> str:
    working, _, number = solution.rpartition("#### ")
    return f"{working}#### {int(number.replace(',', '')) + 1}"


def score(solutions: list[str]) -> list[list[float | None]]:
    """For each solution, its own score and that of its changed copy."""
    sources: dict[str, RewardSource] = {"math": MathSource()}
    with Rewards(
        sources, ScoreConfig(), max_new_tokens=1, total_steps=1, columns=["answer"], tokenizer=None, runtime=None
    ) as rewards:
        scoring = rewards.begin(1)
        for draw, solution in enumerate(solutions):
            texts = [solution, with_final_number_changed(solution)]
            prompt = Prompt("", "", "", [], {"answer": solution})
            scoring.add(Group(draw, prompt, [Completion([0], [0.0], 0.0, "stop", text) for text in texts]))
        return [[one.total for one in scores] for scores in scoring.result().values()]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", type=Path, help="GSM8K as JSONL, with an `answer` in each line")
    lines = parser.parse_args().file.read_bytes().splitlines()
    scores = score([json.loads(line)["answer"] for line in lines])
    print(f"Reference solutions that score 1: {sum(right == 1 for right, _ in scores)} of {len(scores)}")
    print(f"Changed solutions that score 0:   {sum(wrong == 0 for _, wrong in scores)} of {len(scores)}")
    misgraded = [line for line, pair in enumerate(scores, start=1) if pair != [1, 0]]
    if misgraded:
        print("Misgraded lines:", *misgraded)
    return int(bool(misgraded))


if __name__ == "__main__":
    sys.exit(main())
