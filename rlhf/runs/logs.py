"""A run's metrics and completions on disk, as strict JSON lines that a kill at any moment leaves readable."""

import contextlib
import json
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from rlhf.errors import TrainingError

Row = dict[str, Any]

METRICS = "metrics.jsonl"
ROLLOUTS = "rollouts"
EVALS = "evals"
EVAL_METRICS = f"{EVALS}/{METRICS}"
REPORT = "report.html"

# Legal in JSON, but some readers split lines on them, terminals act on them, or UTF-8 cannot hold them.
_FRAGILE = re.compile(r"[\x7f-\x9f\u2028\u2029\ud800-\udfff]")


def _builtin(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else str(value)


def to_json(value: Any) -> str:
    """One line of strict JSON, in which non-finite numbers are null and text in any script stays readable."""
    try:
        text = json.dumps(value, ensure_ascii=False, allow_nan=False, default=_builtin)
    except ValueError:
        finite = json.loads(json.dumps(value, default=_builtin), parse_constant=lambda _: None)
        text = json.dumps(finite, ensure_ascii=False)
    return _FRAGILE.sub(lambda match: f"\\u{ord(match[0]):04x}", text)


def _parse(line: bytes) -> Row:
    try:
        row = json.loads(line, parse_constant=lambda _: None)
    except ValueError:
        return {}
    return row if isinstance(row, dict) else {}


def read_rows(path: Path) -> list[Row]:
    """The whole objects in a file, so not a line that is still being written. A missing file has none."""
    try:
        with path.open("rb") as file:
            return [row for line in file if (row := _parse(line))]
    except FileNotFoundError:
        return []


def read_object(path: Path) -> Row:
    """A JSON file's object, or an empty one if the file is missing or torn."""
    return _parse(path.read_bytes()) if path.is_file() else {}


def dumps_by_step(folder: Path) -> dict[int, Path]:
    """The files of completions in a run's `rollouts` or `evals` folder, in order."""
    matches = ((re.fullmatch(r"step-(\d+)\.jsonl", path.name), path) for path in folder.glob("step-*.jsonl"))
    return dict(sorted((int(match[1]), path) for match, path in matches if match))


def write_whole(path: Path, text: str) -> None:
    """Readers see the old file or the new one, never a part."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{path.name}.{os.getpid()}.partial")
    try:
        partial.write_text(text, encoding="utf-8", newline="\n")
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def _cut_after(path: Path, last_step: int) -> None:
    """Truncation is one system call, and needs no free space."""
    with path.open("rb+") as file:
        position = end = 0
        for line in file:
            position += len(line)
            step = _parse(line).get("step")
            if line.endswith(b"\n") and isinstance(step, int) and step <= last_step:
                end = position
        file.truncate(end)


class RunFiles:
    """Writes the record of a run that has done `start_step` steps, first removing whatever lies past them."""

    def __init__(self, folder: Path, start_step: int) -> None:
        self.folder = folder
        self._unsynced: set[Path] = set()
        with self._explaining_failure():
            folder.mkdir(parents=True, exist_ok=True)
            (folder / METRICS).touch()
            self._rewind(start_step or -1)  # A run that starts over evaluates step 0 again.

    def add_step(self, step: int, metrics: Mapping[str, Any], records: Sequence[Row]) -> None:
        self._add(self.folder / METRICS, self.folder / ROLLOUTS, step, metrics, records)

    def add_evaluation(self, step: int, metrics: Mapping[str, Any], records: Sequence[Row]) -> None:
        self._add(self.folder / EVAL_METRICS, self.folder / EVALS, step, metrics, records)

    def sync(self) -> None:
        """Put all that was written on the disk itself, so that no checkpoint outlives the record of its steps."""
        with self._explaining_failure():
            for path in self._unsynced | {path.parent for path in self._unsynced}:
                with contextlib.suppress(FileNotFoundError):  # Old completions may be deleted to free space.
                    descriptor = os.open(path, os.O_RDONLY)
                    try:
                        os.fsync(descriptor)
                    finally:
                        os.close(descriptor)
        self._unsynced.clear()

    def _rewind(self, last_step: int) -> None:
        for path in (self.folder / METRICS, self.folder / EVAL_METRICS):
            if path.exists():
                _cut_after(path, last_step)
        for dumps in (self.folder / ROLLOUTS, self.folder / EVALS):
            later = [path for step, path in dumps_by_step(dumps).items() if step > last_step]
            for path in [*later, *dumps.glob(".*.partial")]:
                path.unlink()

    def _add(self, log: Path, dumps: Path, step: int, metrics: Mapping[str, Any], records: Sequence[Row]) -> None:
        with self._explaining_failure():
            if records:  # First, so that a step that has metrics has its completions too.
                dump = dumps / f"step-{step:06}.jsonl"
                write_whole(dump, "".join(to_json(record) + "\n" for record in records))
                self._unsynced.add(dump)
            log.parent.mkdir(exist_ok=True)
            with log.open("a", encoding="utf-8", newline="\n") as file:
                file.write(to_json({"step": step, **metrics}) + "\n")
            self._unsynced.add(log)

    @contextlib.contextmanager
    def _explaining_failure(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise TrainingError(
                f"Could not write to {error.filename or self.folder}: {error.strerror}. Checkpoints are untouched; "
                f"once that is put right, `rlhf resume {self.folder}` goes on from the last one."
            ) from error
