"""`rlhf resume`: goes on with a run or a study. It reads the stored config before anything loads torch."""

import logging
import pkgutil
from collections.abc import Iterator, Sequence
from contextlib import chdir, contextmanager
from pathlib import Path

from rlhf.config.checks import missing_inputs, resolve
from rlhf.config.interpolation import configure
from rlhf.config.layers import to_layer
from rlhf.config.overrides import parse_overrides
from rlhf.config.schema.stages import STAGE_CONFIGS
from rlhf.config.study import CompareConfig, stored_study
from rlhf.errors import UserError
from rlhf.runs.folder import RunFolder
from rlhf.runs.paths import starting_directory
from rlhf.runs.results import StudyFolder
from rlhf.runtime.distributed.failures import from_first_rank
from rlhf.types import Record

logger = logging.getLogger(__name__)


def resume(path: Path, overrides: Sequence[str]) -> None:
    stored = from_first_rank(lambda: _read(path))  # Other machines may not see the folder.
    if "plan" in stored:
        _resume_study(path, stored["plan"], overrides)
    else:
        _resume_run(path, stored, overrides)


def _read(folder: Path) -> Record:
    if StudyFolder(folder).is_study:
        return {"plan": StudyFolder(folder).plan()}
    kind, config = RunFolder(folder).experiment()
    return {"kind": kind, "config": config, "directory": RunFolder(folder).record().get("directory")}


def _resume_run(folder: Path, run: Record, overrides: Sequence[str]) -> None:
    kind, stored = run["kind"], run["config"]
    config_class = STAGE_CONFIGS[kind]
    changes = parse_overrides(config_class, overrides)
    if ("run", "dir") in changes:
        raise UserError(f"A run goes on in its own folder. To move it, move {folder} and resume it there.")

    with _working_in(starting_directory(stored, folder, run["directory"]), folder) as path:
        config = resolve(configure(config_class, to_layer(config_class, stored), changes, {("run", "dir"): str(path)}))
        config.is_resumed = True
        if missing_inputs(config):
            raise UserError(
                f"{path} got its data, rewards, tools, environment or estimator from Python. "
                f"To continue it, call rlhf.{kind} again with the same arguments and this folder as run.dir."
            )
        pkgutil.resolve_name(f"rlhf.commands.train:{kind}")(config)


def _resume_study(folder: Path, plan: Record, overrides: Sequence[str]) -> None:
    first_arm = next(iter(plan["arms"].values()))
    with _working_in(starting_directory(first_arm, folder, plan.get("directory")), folder) as path:
        study = stored_study(plan, path, parse_overrides(CompareConfig, overrides))
        for config in study.arms.values():
            config.is_resumed = True
        pkgutil.resolve_name("rlhf.commands.compare:compare")(study)


@contextmanager
def _working_in(directory: Path, folder: Path) -> Iterator[Path]:
    """Yields the path that leads to `folder` from there."""
    if directory == Path.cwd():
        yield folder
        return
    logger.info("Relative paths start at %s, where this run was started.", directory)
    absolute = folder.resolve()
    with chdir(directory):
        yield absolute
