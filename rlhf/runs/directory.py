"""Finds the directory that a stored config's relative paths start at, so that a run opens from anywhere."""

import glob
import os
from collections.abc import Iterator
from pathlib import Path

from rlhf.runs.folder import RunFolder
from rlhf.types import Record


def starting_directory(config: Record, folder: Path, recorded: str | None) -> Path:
    """Of the places that it can be, the one in which most of the config's paths exist. The present one wins a tie.

    `folder` is where the config's `run.dir` is today, which finds a project that has moved with its runs.
    """
    candidates = [Path.cwd()]
    was, now = Path(config.get("run", {}).get("dir") or "").parts, folder.resolve().parts
    if 0 < len(was) < len(now) and now[-len(was) :] == was:
        candidates.append(Path(*now[: -len(was)]))
    if recorded:
        candidates.append(Path(recorded))
    texts = list(_texts([config.get(group) for group in ("model", "critic", "data", "reward", "algo")]))
    return max(candidates, key=lambda candidate: sum(names_a_file(text, candidate) for text in texts))


def directory_of(run: RunFolder) -> Path:
    return starting_directory(run.experiment()[1], run.path, run.record().get("directory"))


def names_a_file(text: str, directory: Path) -> bool:
    """Whether `text` is a path, a pattern of paths or a `file.py:name` that exists from there."""
    if not text or os.path.exists(directory / text):
        return bool(text)
    if ".py:" in text:
        return os.path.exists(directory / text.rpartition(":")[0])
    return "*" in text and bool(glob.glob(text, root_dir=directory))


def _texts(value: object) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict):
        yield from _texts([*value, *value.values()])
    elif isinstance(value, list):
        for item in value:
            yield from _texts(item)
