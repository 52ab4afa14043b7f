"""The value types that the schema is written in."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

from rlhf.errors import UserError

FROM_PYTHON = "<python>"
"""Stands for the path of an estimator, a loss, a tool or an environment that was passed to `rlhf.train`."""


@dataclass(frozen=True)
class Range:
    """Bounds on a number, checked when a config is built."""

    at_least: float | None = None
    above: float | None = None
    at_most: float | None = None
    below: float | None = None

    def __contains__(self, number: float) -> bool:
        return (
            (self.at_least is None or number >= self.at_least)
            and (self.above is None or number > self.above)
            and (self.at_most is None or number <= self.at_most)
            and (self.below is None or number < self.below)
        )

    def __str__(self) -> str:
        bounds = {"at least": self.at_least, "above": self.above, "at most": self.at_most, "below": self.below}
        return ", ".join(f"{words} {bound}" for words, bound in bounds.items() if bound is not None)


class Duration:
    """Marks seconds that may also be written as `90s`, `30m`, `12h`, `2d` or `HH:MM:SS`."""


Count = Annotated[int, Range(at_least=0)]
PositiveCount = Annotated[int, Range(at_least=1)]
NonNegative = Annotated[float, Range(at_least=0)]
Positive = Annotated[float, Range(above=0)]
Fraction = Annotated[float, Range(at_least=0, at_most=1)]
BelowOne = Annotated[float, Range(at_least=0, below=1)]
Seconds = Annotated[float, Range(above=0), Duration]


def check_code_path(path: str | None, key: str, what: str = "function") -> None:
    """Checks what can be checked of a `file.py:name` without running the user's code."""
    if path is None or path == FROM_PYTHON:
        return
    location, _, name = path.rpartition(":")
    if not location or not all(part.isidentifier() for part in name.split(".")):
        raise UserError(f"{key}={path} names no {what}. Write it as file.py:name or package.module:name.")
    if location.endswith(".py"):
        require_file(location, key)


def require_file(path: str, key: str) -> None:
    if not os.path.isfile(os.path.expanduser(path)):
        raise UserError(f"{key}: there is no file {path}. Relative paths start at {Path.cwd()}.")
