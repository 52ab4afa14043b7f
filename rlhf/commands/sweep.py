"""Several runs, one after another in this process. Under a launcher every process walks the same list."""

import gc
import logging
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from rlhf.config.schema.stages import StageConfig
from rlhf.config.study import name_in_wandb
from rlhf.errors import Interrupted, TrainingError, UserError
from rlhf.runs.code import code_files
from rlhf.runs.folder import RunFolder, make_dated_folder
from rlhf.runtime.distributed.processes import Processes
from rlhf.runtime.hub import holding_commits
from rlhf.workers.user_code import holding_files

logger = logging.getLogger(__name__)

Failures = dict[str, Exception]
"""By the run's folder."""


def sweep(command: Callable[..., object], configs: Mapping[str, StageConfig]) -> None:
    """Runs each config in the folder of its name, under their common `run.dir`."""
    first = next(iter(configs.values()))
    folder = common_folder(first.run.dir, "sweep", first.train.device)
    for name, config in configs.items():
        config.run.dir = str(folder / name)
        name_in_wandb(config, folder)
    raise_failures(run_all(command, list(configs.values())), len(configs))
    logger.info("The sweep is done. `rlhf report %s` shows its runs together.", folder)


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


def run_all(command: Callable[..., object], configs: Sequence[StageConfig]) -> Failures:
    """A run that fails does not stop the rest. `train.max_time` counts for them all, as a job's time limit does."""
    with holding_files(file for config in configs for file in code_files(config).values()):
        return _run_each(command, configs)


def _run_each(command: Callable[..., object], configs: Sequence[StageConfig]) -> Failures:
    # After an unforeseen error, the processes may not have come through the same collectives.
    survivable = Exception if Processes().count == 1 else (UserError, TrainingError)
    failures: Failures = {}
    start = time.monotonic()
    for number, config in enumerate(configs, start=1):
        place = f"run {number} of {len(configs)}"
        if config.train.max_time is not None:
            config.train.max_time -= Processes().broadcast(time.monotonic() - start)
            if config.train.max_time <= 0:
                raise Interrupted(f"train.max_time ran out before {place}. {_way_on(config)}")
        commits = Processes().on_main(lambda: _stored_commits(configs))
        logger.info("%s: %s", place.capitalize(), config.run.dir)
        try:
            with holding_commits(commits):
                command(config)
        except Interrupted as error:
            raise Interrupted(f"{error}\nThis was {place}. {_way_on(config)}") from None
        except survivable as error:
            foreseen = isinstance(error, UserError | TrainingError)
            logger.warning("%s failed: %s", config.run.dir, error, exc_info=not foreseen)
            # A copy, because the error's traceback would keep the run's models in memory.
            kind = UserError if isinstance(error, UserError) else TrainingError
            failures[str(config.run.dir)] = kind(str(error) if foreseen else f"{type(error).__name__}: {error}")
        if config.run.dir in failures:
            gc.collect()
    Processes().wait()  # The first may be long in closing its logs, and the ranks must report failures together.
    return failures


def _stored_commits(configs: Sequence[StageConfig]) -> dict[str, str]:
    """So that all the runs start from the same model, whatever happens on the hub between them."""
    commits: dict[str, str] = {}
    for config in configs:
        with suppress(UserError):  # A damaged run fails in its turn.
            commits |= RunFolder(Path(str(config.run.dir))).commits()
    return commits


def raise_failures(failures: Failures, total: int) -> None:
    if failures:
        kind = UserError if all(isinstance(error, UserError) for error in failures.values()) else TrainingError
        folder, first = next(iter(failures.items()))
        raise kind(f"{len(failures)} of {total} runs failed. The first was {folder}: {first}")


def _way_on(config: StageConfig) -> str:
    return f"The same command with run.dir={Path(str(config.run.dir)).parent} continues them all."
