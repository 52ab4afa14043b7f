"""The `reasoning_gym` reward. It runs like a user's function, in a worker and under a time limit."""

import ast
import functools
import json
import re
from collections.abc import Callable

from rlhf.chat.reasoning import after_reasoning
from rlhf.errors import UserError
from rlhf.rewards.conventions import FunctionSpec
from rlhf.rewards.function import FunctionReward
from rlhf.types import Record

# These sets' scorers hand the answer to `eval`, directly or through SymPy. We never run what a model wrote.
EVALUATED_AS_PYTHON = ("binary_matrix", "n_queens", "spiral_matrix", "string_insertion")
EVALUATED_BY_SYMPY = (
    *("countdown", "intermediate_integration", "polynomial_multiplication"),
    *("puzzle24", "simple_integration"),
)
_FUNCTION = r"a?(?:sin|cos|tan|cot|sec|csc)h?|arc(?:sin|cos|tan)|exp|log|ln|sqrt|[Aa]bs|pi"
_FORMULA = re.compile(rf"(?:(?:{_FUNCTION}|[A-Za-z])(?![A-Za-z_])|\.(?=\d)|[\d\s+\-*/^()])*+", re.ASCII)


class ReasoningGymReward(FunctionReward):
    def function_spec(self) -> FunctionSpec:
        if "reasoning_gym" not in self.run.columns:
            raise UserError(f"{self.key} scores only generated problems. Set data.train=reasoning_gym:<name>.")
        return FunctionSpec(f"{__name__}:score", {}, input="text")


def score(completions: list[str], reasoning_gym: list[Record | None]) -> list[float | None]:
    """`reasoning_gym` is the data's column. A row from another source has None there, and gets no reward."""
    pairs = zip(completions, reasoning_gym, strict=True)
    return [_score_one(text, problem) if problem else None for text, problem in pairs]


def _score_one(text: str, problem: Record) -> float:
    from reasoning_gym.utils import extract_answer

    answer = extract_answer(after_reasoning(text) or "")
    if not answer or _would_run_code(problem["name"], answer):
        return 0.0
    return float(_scorer(problem["name"], json.dumps(problem["options"]))(answer, problem["entry"]))


@functools.cache
def _scorer(name: str, options: str) -> Callable[[str, Record], float]:
    from reasoning_gym import create_dataset

    return create_dataset(name, **json.loads(options)).score_answer


def _would_run_code(name: str, answer: str) -> bool:
    if name in EVALUATED_BY_SYMPY:
        return not _FORMULA.fullmatch(answer)
    if name not in EVALUATED_AS_PYTHON:
        return False
    try:
        nodes = ast.walk(ast.parse(answer, mode="eval"))
    except (SyntaxError, ValueError):  # Such as a grid in plain text, which is these sets' usual form.
        return False
    except (RecursionError, MemoryError):
        return True
    values = (ast.Expression, ast.Constant, ast.List, ast.Tuple, ast.Name, ast.Load, ast.UnaryOp, ast.USub)
    return not all(isinstance(node, values) for node in nodes)
