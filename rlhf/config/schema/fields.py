"""What the schema is written in: the types of values, and the marks that say what a key matters for."""

import os
import re
from pathlib import Path
from typing import Annotated
from urllib.parse import urlsplit

from annotated_types import Interval

from rlhf.errors import UserError

FROM_PYTHON = "<python>"
"""Stands for the path of an estimator, a loss, a tool or an environment that was passed to `rlhf.train`."""


Count = Annotated[int, Interval(ge=0)]
PositiveCount = Annotated[int, Interval(ge=1)]
NonNegative = Annotated[float, Interval(ge=0)]
Positive = Annotated[float, Interval(gt=0)]
Fraction = Annotated[float, Interval(ge=0, le=1)]
BelowOne = Annotated[float, Interval(ge=0, lt=1)]
Seconds = Annotated[float, Interval(gt=0), "duration"]
"""They may also be written as `90s`, `30m`, `12h`, `2d` or `HH:MM:SS`."""

NAME = re.compile(r"\w[\w-]*")
"""The form of the name of a reward source, a held-out set or an arm."""

# A mark is a field's `metadata`, and `|` joins several. It covers all keys inside the field, and holds in subclasses.
Mark = dict[str, bool]
SPEED: Mark = {"speed": True}
"""How the run uses the hardware, or how long it waits. It may change on resume, and splits no report's arms."""
BOOKKEEPING: Mark = {"bookkeeping": True}
"""What the run records, and where. As `SPEED`, but no study compares arms that differ in this alone."""
EXTENT: Mark = {"extent": True}
"""How long the run goes on, or how it is evaluated. It may change on resume, but the results are another arm's."""
FIXED: Mark = {"fixed": True}
"""A checkpoint means nothing with another value, so a fork cannot change it."""
SAMPLES: Mark = {"samples": True}
"""It decides what a batch holds."""
SCALE: Mark = {"scale": True}
"""With another value, a fork's held-out figures are on another scale than its parent's."""
INHERITED: Mark = {"inherited": True}
"""A run brings it along to `eval`, `generate`, `chat` and `gradients`."""
NOT_INHERITED: Mark = {"not inherited": True}
"""An exception inside a field that is `INHERITED`."""
PUBLIC: Mark = {"public": True}
"""Text that says what was trained on what. A tracker gets no other free text."""
MEASURE: Mark = {"measure": True}
"""It decides what the held-out figures are taken on, so runs that differ in it cannot be ranked."""
NEEDS_TRUST: Mark = {"needs trust": True}
"""It runs code, or sends requests and the values of environment variables. Someone else's run may not set it."""
LATE_PATH: Mark = {"late path": True}
"""It may name a file that is opened once the user's code has run, and perhaps changed the working directory."""
NEEDS_EXTRA: Mark = {"needs extra": True}
"""A switch in `log` whose library, and the extra that installs it, are named as it is."""


def check_name(name: str, what: str) -> None:
    if not NAME.fullmatch(name):
        raise UserError(f"{what} may hold only letters, digits, _ and -, not {name!r}.")


def is_http_address(url: str) -> bool:
    try:
        parts = urlsplit(url)
        return parts.scheme in ("http", "https") and bool(parts.hostname) and parts.port != 0 and url.isprintable()
    except ValueError:
        return False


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
