"""A run's folder: who owns it, which experiment it holds, and which checkpoints. Only the main process uses this."""

import errno
import fcntl
import json
import logging
import re
import shutil
import sys
import time
import uuid
from contextlib import suppress
from importlib import metadata
from itertools import count
from pathlib import Path
from typing import Any

import yaml

import rlhf
from rlhf.config.experiment import FORMAT, differences, read_record, read_stored
from rlhf.errors import UserError
from rlhf.runs import atomic, checkpoint

logger = logging.getLogger(__name__)

LIBRARIES = ("torch", "transformers", "accelerate", "peft", "datasets")


def new_run_dir(label: str) -> Path:
    stem = f"runs/{time.strftime('%Y%m%d-%H%M%S')}-{label}"
    for path in (Path(stem if number == 1 else f"{stem}-{number}") for number in count(1)):
        try:
            path.mkdir(parents=True)
        except FileExistsError:
            continue
        except OSError as error:
            raise UserError(
                f"Cannot make {path}: {error.strerror}. Set run.dir to a folder that you can write."
            ) from None
        break
    return path


def checkpoints(run: Path) -> dict[int, Path]:
    """By step, oldest first."""
    found = (re.fullmatch(r"step-(\d+)", path.name) for path in (run / "checkpoints").glob("step-*"))
    return dict(sorted((int(match[1]), run / "checkpoints" / match[0]) for match in found if match))


class RunFolder:
    def __init__(self, path: Path) -> None:
        """Takes the folder's lock. A POSIX record lock dies with its process, and no child inherits it."""
        self.path = path
        try:
            path.mkdir(parents=True, exist_ok=True)
            if not (path / "run.json").exists() and any(not entry.name.startswith(".") for entry in path.iterdir()):
                raise UserError(f"run.dir: {path} is not empty and is not a run's folder. Choose a new or empty one.")
            self._lock = (path / ".lock").open("a")
        except OSError as error:
            raise UserError(f"run.dir: cannot use {path}: {error.strerror}. Choose another folder.") from None
        try:
            fcntl.lockf(self._lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:
            if error.errno in (errno.EACCES, errno.EAGAIN):
                self._lock.close()
                raise UserError(f"run.dir: a live run is using {path}. Stop it, or choose another folder.") from None
            logger.warning("%s cannot be locked (%s). Take care that no other run uses it.", path, error.strerror)

    def close(self) -> None:
        """A run that failed before it began leaves nothing behind."""
        if [entry.name for entry in self.path.iterdir()] == [".lock"]:
            with suppress(OSError):
                (self.path / ".lock").unlink()
                if self.path.parent == Path("runs"):
                    self.path.rmdir()
        self._lock.close()

    def check_same_experiment(self, kind: str, config: dict[str, Any]) -> None:
        metrics = self.path / "metrics.jsonl"
        if not checkpoints(self.path) and not (metrics.exists() and metrics.stat().st_size):
            return  # No step was ever taken here, so there is nothing to lose.
        stored_kind, stored = read_stored(self.path)
        changes = differences(stored, config) if stored_kind == kind else [f"it is a run of `rlhf {stored_kind}`"]
        if changes:
            listed = "\n  ".join(changes)
            raise UserError(f"{self.path} holds another experiment:\n  {listed}\nChoose another run.dir, or undo that.")

    def summary(self) -> dict[str, Any] | None:
        """Present once the run has finished and its model is written."""
        path = self.path / "summary.json"
        return read_record(path, ["steps", "planned_steps"]) if path.exists() else None

    def newest_whole_checkpoint(self) -> Path | None:
        """Newer, damaged ones are set aside and never deleted."""
        damaged = {}
        for path in reversed(checkpoints(self.path).values()):
            if problem := checkpoint.damage(path):
                damaged[path] = problem
                continue
            for bad, problem in damaged.items():
                aside = bad.rename(bad.with_name(f"{bad.name}.damaged-{uuid.uuid4().hex[:6]}"))
                logger.warning("%s is damaged: %s. It is now %s, and %s is used.", bad, problem, aside.name, path.name)
            return path
        if damaged:
            problems = "; ".join(f"{path.name}: {problem}" for path, problem in damaged.items())
            raise UserError(
                f"Every checkpoint of {self.path} is damaged ({problems}). Restore one, or remove them to start again."
            )
        return None

    def precision(self) -> str | None:
        """What the run last computed in. The first release did not record it."""
        return read_record(self.path / "run.json", []).get("precision")

    def begin(self, kind: str, config: dict[str, Any], what_runs: dict[str, str | None]) -> str:
        """Records the config in force and the device, precision and sampler. Returns the run's id."""
        for leftover in (*self.path.glob(".*.partial"), *self.path.glob("checkpoints/.*.partial")):
            shutil.rmtree(leftover, ignore_errors=True)
        if not (self.path / "run.json").exists():
            record = {
                "format": FORMAT,
                "kind": kind,
                "id": uuid.uuid4().hex[:12],
                "command": sys.argv,
                "versions": _versions(),
            }
            atomic.write_text(self.path / "run.json", json.dumps(record, indent=1))
        record = read_record(self.path / "run.json", ["id"])
        atomic.write_text(self.path / "run.json", json.dumps(record | {"kind": kind} | what_runs, indent=1))
        (self.path / "summary.json").unlink(missing_ok=True)
        atomic.write_text(self.path / "config.yaml", yaml.safe_dump(config, sort_keys=False, allow_unicode=True))
        return str(record["id"])

    def finish(self, summary: dict[str, Any]) -> None:
        atomic.write_text(self.path / "summary.json", json.dumps({"format": FORMAT, **summary}, indent=1))

    def prune(self, keep: int, best_step: int | None) -> None:
        for step, path in list(checkpoints(self.path).items())[:-keep]:
            if step != best_step:
                atomic.remove_folder(path)


def _versions() -> dict[str, str]:
    versions = {"rlhf": rlhf.__version__, "python": sys.version.split()[0]}
    for library in LIBRARIES:
        with suppress(metadata.PackageNotFoundError):
            versions[library] = metadata.version(library)
    return versions
