"""A run's metrics and completions on disk."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from rlhf.errors import TrainingError
from rlhf.runs import atomic
from rlhf.runs.folder import RunFolder, by_step, step_name
from rlhf.runs.jsonl import cut_after, to_json, write_records
from rlhf.types import Metrics, Record


def dumps_by_step(folder: Path) -> dict[int, Path]:
    """The files of completions in a run's `rollouts` or `evals` folder, in order."""
    return by_step(folder, ".jsonl")


class RunLogs:
    """Writes the logs of a run that has done `start_step` steps, first removing whatever lies past them."""

    def __init__(self, path: Path, start_step: int) -> None:
        self.folder = RunFolder(path)
        self._unsynced: set[Path] = set()
        with self._explaining_failure():
            path.mkdir(parents=True, exist_ok=True)
            self.folder.metrics_file.touch()
            self._rewind(start_step or -1)  # A run that starts over evaluates step 0 again.

    def add_step(self, step: int, metrics: Metrics, records: Sequence[Record]) -> None:
        self._add(self.folder.metrics_file, self.folder.rollouts, step, metrics, records)

    def add_evaluation(self, step: int, metrics: Metrics, records: Sequence[Record]) -> None:
        self._add(self.folder.eval_metrics_file, self.folder.evals, step, metrics, records)

    def sync(self) -> None:
        """Puts all that was written on the disk itself, so that no checkpoint outlives the log of its steps."""
        folders = {path.parent for path in self._unsynced}
        with self._explaining_failure():
            for path in self._unsynced | folders:
                with suppress(FileNotFoundError):  # Old completions may be deleted to free space.
                    atomic.flush(path)
        self._unsynced.clear()

    def _rewind(self, last_step: int) -> None:
        for path in (self.folder.metrics_file, self.folder.eval_metrics_file):
            if path.exists():
                cut_after(path, last_step)
        for dumps in (self.folder.rollouts, self.folder.evals):
            later = [path for step, path in dumps_by_step(dumps).items() if step > last_step]
            for path in [*later, *dumps.glob(".*.partial")]:
                path.unlink()

    def _add(self, log: Path, dumps: Path, step: int, metrics: Metrics, records: Sequence[Record]) -> None:
        with self._explaining_failure():
            if records:  # First, so that a step that has metrics has its completions too.
                dump = dumps / f"{step_name(step)}.jsonl"
                write_records(dump, records)
                self._unsynced.add(dump)
            log.parent.mkdir(exist_ok=True)
            with log.open("a", encoding="utf-8", newline="\n") as file:
                file.write(to_json({"step": step, **metrics}) + "\n")
            self._unsynced.add(log)

    @contextmanager
    def _explaining_failure(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise TrainingError(
                f"Could not write to {error.filename or self.folder.path}: {error.strerror}. "
                f"Checkpoints are untouched; once that is put right, `rlhf resume {self.folder.path}` goes on from "
                "the last one."
            ) from error
