"""Several runs under one folder: those of a sweep, or of a study. Under torchrun every process walks the same list."""

import gc
import logging
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from rlhf.config.schema.stages import StageConfig
from rlhf.config.secrets import redact_message
from rlhf.errors import Interrupted, TrainingError, UserError
from rlhf.runs.code import code_files
from rlhf.runs.folder import RunFolder, make_dated_folder
from rlhf.runs.logs import RunHistory, read_run
from rlhf.runtime.distributed.processes import Processes
from rlhf.runtime.hub import holding_commits
from rlhf.workers.user_code import holding_files

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Job:
    """One run. A launcher may send it to another process."""

    command: Callable[..., object]
    config: StageConfig
    place: str
    siblings: list[Path]

    def attempt(self) -> Exception | None:
        """Returns what ended the run early, as a copy: the error's traceback would keep the run's models in memory."""
        processes = Processes(self.config.train.device)
        # After an unforeseen error, the processes may not have come through the same collectives.
        survivable = Exception if processes.count == 1 else (UserError, TrainingError)
        commits = processes.on_main(self._stored_commits)
        logger.info("%s: %s", self.place.capitalize(), self.config.run.dir)
        try:
            with holding_commits(commits):
                self.command(self.config)
        except Interrupted as error:
            return Interrupted(f"{error}\nThis was {self.place}. {self.way_on}")
        except survivable as error:
            foreseen = isinstance(error, UserError | TrainingError)
            logger.warning("%s failed: %s", self.config.run.dir, error, exc_info=not foreseen)
            kind = UserError if isinstance(error, UserError) else TrainingError
            return kind(redact_message(str(error) if foreseen else f"{type(error).__name__}: {error}"))
        return None

    @property
    def way_on(self) -> str:
        return f"The same command with run.dir={Path(str(self.config.run.dir)).parent} continues them all."

    def _stored_commits(self) -> dict[str, str]:
        """So that all the runs start from the same model, whatever happens on the hub between them."""
        commits: dict[str, str] = {}
        for folder in self.siblings:
            with suppress(UserError):  # A damaged run fails in its turn.
                commits |= RunFolder(folder).commits()
        return commits


Launch = Callable[[Path, list[Job]], list[Exception | None]]
"""Attempts the jobs elsewhere, and waits for them. It is given their common folder."""


class RunQueue:
    """Starts runs, in one batch or several. A run that fails does not stop the rest."""

    def __init__(self, command: Callable[..., object], folder: Path, total: int, launch: Launch | None = None) -> None:
        self.command, self.folder, self.total, self._launch = command, folder, total, launch
        self.outcomes: dict[str, RunHistory | Exception | None] = {}
        """By the name of each run's folder. Only the main process reads a finished run's history."""
        self._start = time.monotonic()

    def run_all(self, configs: Sequence[StageConfig]) -> None:
        folders = [Path(str(config.run.dir)) for config in configs]
        siblings = [self.folder / name for name in self.outcomes] + folders
        numbered = enumerate(configs, start=len(self.outcomes) + 1)
        jobs = [Job(self.command, config, f"run {number} of {self.total}", siblings) for number, config in numbered]
        with holding_files(file for config in configs for file in code_files(config).values()):
            errors = self._launch(self.folder, jobs) if self._launch and jobs else map(self._attempt_here, jobs)
            for folder, error in zip(folders, errors, strict=True):
                if isinstance(error, Interrupted):
                    raise error
                self.outcomes[folder.name] = error or (read_run(folder) if Processes().is_main else None)
                if error:
                    gc.collect()
        Processes().wait()  # The first may be long in closing its logs, and the ranks must report failures together.

    @property
    def failures(self) -> dict[str, Exception]:
        return {name: outcome for name, outcome in self.outcomes.items() if isinstance(outcome, Exception)}

    def raise_failures(self) -> None:
        if self.failures:
            kind = UserError if all(isinstance(error, UserError) for error in self.failures.values()) else TrainingError
            name, first = next(iter(self.failures.items()))
            count = f"{len(self.failures)} of {len(self.outcomes)}"
            raise kind(f"{count} runs failed. The first was {self.folder / name}: {first}")

    def _attempt_here(self, job: Job) -> Exception | None:
        """`train.max_time` counts for all the runs of this process, as a job's time limit does."""
        train = job.config.train
        if train.max_time is not None:
            left = train.max_time - Processes().broadcast(time.monotonic() - self._start)
            if left <= 0:
                return Interrupted(f"train.max_time ran out before {job.place}. {job.way_on}")
            train.max_time = left
        return job.attempt()


def common_folder(given: str | None, kind: str, device: str) -> Path:
    """The processes join here, so `device` is the first run's `train.device`."""

    def choose() -> Path:
        folder = Path(given).expanduser() if given else make_dated_folder(kind)
        if RunFolder(folder).is_run:
            raise UserError(f"run.dir={folder} holds a single run. Give the {kind} a folder of its own.")
        try:
            folder.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise UserError(f"Cannot make the folder run.dir={folder}: {error.strerror}.") from None
        return folder

    return Processes(device).on_main(choose)
