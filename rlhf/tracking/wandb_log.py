"""Metrics, and completions if asked, in Weights & Biases. It never prompts, and its failures never end a run."""

import contextlib
import logging
import os
import sys
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Literal

from rlhf.config.schema import WandbConfig
from rlhf.config.secrets import hide, redact
from rlhf.runs.folder import RunFolder
from rlhf.runs.logs import read_run
from rlhf.tracking.console import plain
from rlhf.tracking.formatting import prompt_text
from rlhf.tracking.settings import tracked_settings
from rlhf.tracking.wandb_progress import WandbProgress
from rlhf.types import Kind, Metrics, Record

if TYPE_CHECKING:
    import wandb

logger = logging.getLogger(__name__)

Mode = Literal["online", "offline", "disabled"]

TABLE_ROWS = 64
PATIENCE_SECONDS = 60
OPTIONAL_COLUMNS = ("set", "finish_reason", "turns", "chosen", "score")
"""Sampled completions have a reason for ending. The answers in `rlhf rm`'s pairs are chosen or not."""
SERVICE_VARIABLE = "WANDB_SERVICE"
"""wandb sets this when it starts its background process."""


def _logged_in() -> bool:
    import wandb

    return wandb.run is not None or wandb.login(prompt=False, verify=False)


def _users_settings() -> "wandb.Settings":
    """What `wandb offline`, `wandb init` and the variables say now. wandb's own copy is read once in a process."""
    import wandb

    folder = Path(os.environ.get("WANDB_CONFIG_DIR") or "~/.config/wandb").expanduser()
    settings = wandb.Settings(settings_system=str(folder / "settings"), silent=True)
    settings.update_from_system_settings()
    settings.update_from_env_vars(dict(os.environ))
    return settings


def choose_mode(mode: str) -> Mode:
    if mode == "auto" and os.environ.get("WANDB_DISABLED", "").lower() in ("1", "true", "yes", "on"):
        return "disabled"
    wanted = os.environ.get("WANDB_MODE") if mode == "auto" else mode
    if not wanted:
        with contextlib.suppress(ImportError):
            wanted = _users_settings().mode
    if wanted in ("offline", "dryrun"):
        return "offline"
    if wanted == "disabled":
        return "disabled"
    with contextlib.suppress(ImportError):
        if _logged_in():
            return "online"
    if mode == "online":
        logger.warning("log.wandb.mode is online, but wandb has no login, so it is off. Run `wandb login`.")
    return "disabled"


class WandbLog:
    def __init__(self, settings: WandbConfig, folder: Path, config: Record, kind: Kind, run_id: str) -> None:
        self._run: wandb.Run | None = None
        self._broken = False
        self._sends_samples = settings.samples
        self._service_was_running = SERVICE_VARIABLE in os.environ
        self._exit_hooks = (sys.exit, sys.excepthook)
        with self._surviving_failure():
            mode = choose_mode(settings.mode)
            if mode != "disabled":
                earlier = read_run(folder).by_step()
                self._progress = WandbProgress(RunFolder(folder), steps_done=max(earlier, default=-1))
                self._start(mode, settings, folder, config, kind, run_id)
                for step, metrics in earlier.items():
                    self.log(step, metrics, {})

    def _start(self, mode: Mode, settings: WandbConfig, folder: Path, config: Record, kind: Kind, run_id: str) -> None:
        import wandb

        own = _users_settings()
        group = settings.group or own.run_group
        if own.run_id and not group:  # The runs of a study cannot share one.
            run_id = own.run_id
        self._run = wandb.init(
            mode=mode,
            project=redact(settings.project or own.project or "rlhf"),
            name=redact(settings.name or own.run_name or folder.resolve().name),
            group=group and redact(group),
            job_type=own.run_job_type or kind,
            dir=os.environ.get("WANDB_DIR") or folder,
            config=hide(config) if settings.samples else tracked_settings(config, kind),
            allow_val_change=True,
            id=self._progress.run_id(run_id),
            resume="allow" if mode == "online" else None,
            reinit="create_new",  # Leaves alone any run that the caller has open.
            settings=wandb.Settings(
                console="off",
                silent=True,
                init_timeout=PATIENCE_SECONDS,
                finish_timeout=PATIENCE_SECONDS,
                # wandb would gather these itself, secrets and all: the command line, the script and the git remote.
                x_disable_meta=True,
                x_save_requirements=False,
                save_code=False,
                disable_code=True,
                disable_git=True,
            ),
        )
        self._progress.begin(Path(self._run.settings.sync_file) if mode == "offline" else None)
        # wandb's own step counts calls, and offline starts again at each resume, so its charts use a step of ours.
        self._run.define_metric("step")
        self._run.define_metric("*", step_metric="step")
        if mode == "online":
            logger.info("wandb: %s", self._run.url)
        else:
            logger.info("wandb: offline; upload with `wandb sync %s`", Path(self._run.dir).parent)

    def log(
        self, step: int, metrics: Metrics, completions: Mapping[str, Sequence[Record]], *, is_addition: bool = False
    ) -> None:
        """`completions` holds records by the name of their table.

        wandb cannot delete a point, so a step that a resumed run takes again is not sent again. With `is_addition`,
        these metrics are new although their step is not.
        """
        if self._run is None or self._broken or (step <= self._progress.last_step and not is_addition):
            return
        with self._surviving_failure():
            sent = completions if self._sends_samples else {}
            tables = {name: _table(step, records) for name, records in sent.items() if records}
            self._run.log({"step": step, **metrics, **tables})
            self._progress.add(step)

    def close(self, failed: bool) -> None:
        if self._run is not None:
            with self._surviving_failure():
                self._run.finish(exit_code=int(failed))
        if SERVICE_VARIABLE in os.environ and not self._service_was_running:
            with self._surviving_failure():
                self._stop_service()

    def _stop_service(self) -> None:
        """It would outlive the run, and so would its variable and the hooks that wandb puts on the process's exit."""
        import wandb

        if wandb.run is not None:  # The caller has opened a run of their own since, which needs it.
            return
        sys.exit, sys.excepthook = self._exit_hooks
        with contextlib.suppress(SystemExit):  # wandb exits if its service had failed.
            wandb.teardown()

    @contextlib.contextmanager
    def _surviving_failure(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if not self._broken:
                logger.warning("wandb failed and is now off; the run's folder still gets everything. (%s)", error)
            self._broken = True


def _table(step: int, records: Sequence[Record]) -> "wandb.Table":
    """It has the columns that these records have."""
    import wandb

    rows = [_row(step, record) for record in records[:TABLE_ROWS]]
    columns = list(dict.fromkeys(column for row in rows for column in row))
    return wandb.Table(columns=columns, data=[[row.get(column) for column in columns] for row in rows])


def _row(step: int, record: Record) -> Record:
    row = {
        "step": step,
        "group": record["group"],
        "prompt": plain(prompt_text(record["prompt"])),
        "completion": plain(record["completion"]),
    }
    if "messages" in record:
        row["completion"] = plain(prompt_text(record["messages"][record["prompt_messages"] :]))
    row |= {column: record[column] for column in OPTIONAL_COLUMNS if column in record}
    for source, reward in sorted(record.get("rewards", {}).items()):
        row[f"reward/{source}"] = reward
    return row
