"""Reading run folders, finished or live."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from rlhf.errors import UserError
from rlhf.runs.logs import EVAL_METRICS, METRICS, Row, read_object, read_rows
from rlhf.tracking.formatting import HEADLINES


@dataclass(frozen=True)
class RunHistory:
    folder: Path
    config: dict[str, Any]
    kind: str
    command: str | list[str]
    metrics: list[Row]
    evals: list[Row]
    """From step 0, which is before training."""
    summary: Row
    """Empty until the run has ended."""

    def series(self, key: str) -> dict[int, float]:
        """A metric by step, on the steps that have it."""
        rows = self.evals if key.startswith("eval/") and self.evals else self.metrics
        return {row["step"]: row[key] for row in rows if isinstance(row.get(key), int | float)}


def _is_run(folder: Path) -> bool:
    return (folder / METRICS).is_file() or read_object(folder / "run.json").get("kind") in HEADLINES


def _read_config(path: Path) -> dict[str, Any]:
    try:
        config = yaml.safe_load(path.read_bytes()) if path.is_file() else {}
    except yaml.YAMLError:
        config = None
    if not isinstance(config, dict):
        raise UserError(f"{path} is not a run's config in YAML. Repair it, or leave this run out.")
    return config


def _read_steps(path: Path) -> list[Row]:
    return [row for row in read_rows(path) if isinstance(row.get("step"), int)]


def read_run(folder: Path) -> RunHistory:
    if not _is_run(folder):
        raise UserError(f"{folder} is not a run's folder: it has no {METRICS}. Give the `run.dir` of a run.")
    about = read_object(folder / "run.json")
    return RunHistory(
        folder=folder,
        config=_read_config(folder / "config.yaml"),
        kind=about["kind"] if about.get("kind") in HEADLINES else "train",
        command=about.get("command") or "",
        metrics=_read_steps(folder / METRICS),
        evals=_read_steps(folder / EVAL_METRICS),
        summary=read_object(folder / "summary.json"),
    )


def _runs_under(folder: Path, depth: int) -> Iterator[Path]:
    try:
        if _is_run(folder):
            yield folder
        elif depth and folder.is_dir():
            # Shorter names first puts a sweep's run 2 before its run 10.
            for child in sorted(folder.iterdir(), key=lambda path: (path.name.isdigit() and len(path.name), path.name)):
                if not child.name.startswith("."):
                    yield from _runs_under(child, depth - 1)
    except PermissionError:
        return


def find_runs(paths: Sequence[Path | str]) -> list[Path]:
    """The runs that `paths` name, each once. A study's or a sweep's folder stands for the runs in it."""
    runs: dict[Path, Path] = {}
    for path in map(Path, paths):
        found = list(_runs_under(path, depth=4))
        if not found:
            cause = "holds no run" if path.exists() else "does not exist"
            raise UserError(f"{path} {cause}. Give a run's folder, which has a {METRICS}, or a folder of runs.")
        for run in found:
            runs.setdefault(run.resolve(), run)
    if not runs:
        raise UserError("Give at least one run's folder.")
    return list(runs.values())
