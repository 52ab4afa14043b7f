"""Several runs under one folder: those of a sweep, or of a study. Under torchrun every process walks the same list."""

import gc
import logging
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from rlhf.config.schema.stages import StageConfig
from rlhf.config.secrets import redact_message
from rlhf.config.study import name_in_wandb
from rlhf.errors import Interrupted, TrainingError, UserError
from rlhf.evaluation.study import SweepResults
from rlhf.runs.code import code_files
from rlhf.runs.folder import RunFolder, make_dated_folder
from rlhf.runs.logs import RunHistory, read_run
from rlhf.runtime.distributed.processes import Processes
from rlhf.runtime.hub import holding_commits
from rlhf.tracking.console import print_table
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
        self.names: list[str] = []
        """Of the runs' folders."""
        self.failures: dict[str, Exception] = {}
        self._start = time.monotonic()

    def run_all(self, configs: Sequence[StageConfig]) -> None:
        names = [Path(str(config.run.dir)).name for config in configs]
        siblings = [self.folder / name for name in self.names + names]
        numbered = enumerate(configs, start=len(self.names) + 1)
        jobs = [Job(self.command, config, f"run {number} of {self.total}", siblings) for number, config in numbered]
        self.names += names
        with holding_files(file for config in configs for file in code_files(config).values()):
            errors = self._launch(self.folder, jobs) if self._launch else map(self._attempt_here, jobs)
            for name, error in zip(names, errors, strict=True):
                if isinstance(error, Interrupted):
                    raise error
                if error:
                    self.failures[name] = error
                    gc.collect()
        Processes().wait()  # The first may be long in closing its logs, and the ranks must report failures together.

    def raise_failures(self) -> None:
        if self.failures:
            kind = UserError if all(isinstance(error, UserError) for error in self.failures.values()) else TrainingError
            name, first = next(iter(self.failures.items()))
            count = f"{len(self.failures)} of {len(self.names)}"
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


class Sweep(RunQueue):
    """As a context, it ends with the table of its runs."""

    def __init__(
        self, command: Callable[..., object], first: StageConfig, metric: str, total: int, launch: Launch | None
    ) -> None:
        super().__init__(command, common_folder(first.run.dir, "sweep", first.train.device), total, launch)
        self._metric = metric
        self._histories: dict[str, RunHistory | None] = {}
        self._held = ExitStack()  # Also between batches.
        self._held.enter_context(holding_files(code_files(first).values()))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, _type: object, error: BaseException | None, _traceback: object) -> None:
        self._held.close()
        if error is None:
            Processes().on_main(self._show_results)
            self.raise_failures()

    def run(self, configs: Mapping[str, StageConfig | UserError]) -> None:
        """Each goes in the folder of its name. An error stands for a run that has no valid config."""
        valid = []
        for name, config in configs.items():
            if isinstance(config, UserError):
                logger.warning("%s failed: %s", self.folder / name, config)
                self.names.append(name)
                self.failures[name] = config
            else:
                config.run.dir = str(self.folder / name)
                name_in_wandb(config, self.folder)
                valid.append(config)
        if valid:
            self.run_all(valid)

    def results(self) -> SweepResults:
        for name in self.names[len(self._histories) :]:
            has_ended = name not in self.failures and RunFolder(self.folder / name).is_run
            self._histories[name] = read_run(self.folder / name) if has_ended else None
        return SweepResults(self._histories, self._metric)

    def _show_results(self) -> None:
        if len(self.failures) < len(self.names):
            results = self.results()
            print_table(results.verdict(), *results.table())
            logger.info("The sweep is done. `rlhf report %s` shows its runs together.", self.folder)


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
