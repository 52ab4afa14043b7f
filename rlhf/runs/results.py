"""The folders of results that are not runs: a study's, which holds a run for each arm and seed, and `rlhf eval`'s."""

import json
import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from rlhf.errors import UserError
from rlhf.runs import atomic
from rlhf.runs.folder import RUNS
from rlhf.runs.migrations import upgrade_study
from rlhf.runs.migrations.pins import Pins, pins_in_force
from rlhf.runs.records import RESULTS_FORMAT, read_record, to_json, to_yaml, write_record, write_records
from rlhf.types import Record


@dataclass
class StudyFolder:
    path: Path

    def __post_init__(self) -> None:
        self.plan_file = self.path / "study.json"
        self.results_file = self.path / "results.json"
        self.report_file = self.path / "report.html"

    @property
    def is_study(self) -> bool:
        return self.plan_file.is_file()

    def plan(self) -> Record:
        return upgrade_study(read_record(self.plan_file, ["arms", "seeds"]))

    def pins(self) -> dict[str, tuple[Pins, Record]]:
        """By arm, with its stored config. A study that has not begun has none."""
        if not self.is_study:
            return {}
        plan = self.plan()
        return {arm: (plan["pins"][arm], config) for arm, config in plan["arms"].items()}

    def write_plan(self, plan: Record) -> None:
        pins = {arm: pins_in_force(*stored, plan["arms"].get(arm, {})) for arm, stored in self.pins().items()}
        write_record(self.plan_file, plan | {"directory": str(Path.cwd()), "pins": pins})

    def write_results(self, results: Record) -> None:
        write_record(self.results_file, results, RESULTS_FORMAT)


def stored_arms(run_dir: str | None) -> list[str]:
    folder = StudyFolder(Path(run_dir or "").expanduser())
    return list(folder.pins()) if run_dir else []


def require_unused(name: str | None) -> None:
    """Checks `run.dir` before any work, and leaves nothing behind."""
    folder = Path(name).expanduser() if name else RUNS
    if name and folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise UserError(f"run.dir: {folder} already exists and is not empty. Choose another folder for the results.")
    nearest = next(path for path in (folder, *folder.parents) if path.exists())
    if not nearest.is_dir() or not os.access(nearest, os.W_OK):
        raise UserError(f"run.dir: cannot write in {nearest}. Choose another folder for the results.")


@dataclass
class EvaluationFolder:
    path: Path

    def __post_init__(self) -> None:
        self.scorecard_file = self.path / "eval.json"
        self.config_file = self.path / "config.yaml"
        self.completion_files = (self.path / "completions.jsonl", self.path / "completions-against.jsonl")

    def write(self, config: Record, scorecard: Record, completions: Sequence[list[Record]]) -> None:
        """`completions` has a list for each model."""
        for file, records in zip(self.completion_files, completions, strict=False):
            write_records(file, records)
        atomic.write_text(self.config_file, to_yaml(config))
        finite = json.loads(to_json(scorecard))
        write_record(self.scorecard_file, finite, RESULTS_FORMAT)

    def scorecard(self) -> Record:
        return read_record(self.scorecard_file)
