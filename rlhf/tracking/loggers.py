"""A run's metrics in TensorBoard and in MLflow. Each holds a step once, however often the run has taken it."""

import contextlib
import json
import logging
import math
import os
import re
import struct
import sys
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Literal, Protocol
from urllib.parse import unquote, urlsplit

from rlhf.config.schema.keys import dotted
from rlhf.config.schema.run import LogConfig, WandbConfig
from rlhf.config.secrets import hide, redact
from rlhf.runs import atomic
from rlhf.runs.folder import RunFolder
from rlhf.runs.logs import read_run
from rlhf.runs.records import read_object, to_json
from rlhf.tracking.console import plain
from rlhf.tracking.formatting import prompt_text
from rlhf.tracking.settings import tracked_settings
from rlhf.types import Kind, Metrics, Record

RUN_TAG = "rlhf.id"
MLFLOW_STATUS = {"finished": "FINISHED", "stopped": "KILLED", "failed": "FAILED"}


class MetricLog(Protocol):
    last_step: int
    """The last that it holds, or -1."""

    def log(self, step: int, metrics: Metrics) -> None: ...

    def close(self, ending: str) -> None:
        """`ending` is `finished`, `stopped` or `failed`."""


class TensorBoardLog:
    """Its files may hold steps that a resumed run has gone back on, so they are written anew."""

    last_step = -1

    def __init__(self, folder: Path) -> None:
        from torch.utils.tensorboard import SummaryWriter

        for file in folder.glob("events.out.tfevents.*"):
            file.unlink()
        self._writer = SummaryWriter(str(folder), flush_secs=10)

    def log(self, step: int, metrics: Metrics) -> None:
        for name, value in _numbers(metrics):
            self._writer.add_scalar(name, value, step)

    def close(self, ending: str) -> None:
        self._writer.close()


class MlflowLog:
    """Through a client of its own, which leaves alone any run that the caller has open."""

    def __init__(self, name: str, config: Record, kind: Kind, run_id: str) -> None:
        from mlflow import MlflowClient, get_tracking_uri
        from mlflow.entities import Param

        address = urlsplit(get_tracking_uri())
        # `databricks` has no scheme either.
        self._is_file_store = address.scheme in ("", "file") and address.path != "databricks"
        # In full, since the user's code may change the working directory.
        folder = Path(unquote(address.path)).absolute().as_uri() if self._is_file_store else None
        self._client = client = MlflowClient(folder)
        experiment_id = os.environ.get("MLFLOW_EXPERIMENT_ID")
        if not experiment_id:
            experiment_name = os.environ.get("MLFLOW_EXPERIMENT_NAME") or "rlhf"
            experiment = client.get_experiment_by_name(experiment_name)
            experiment_id = experiment.experiment_id if experiment else client.create_experiment(experiment_name)
        earlier = client.search_runs([experiment_id], f"tags.`{RUN_TAG}` = '{run_id}'")
        self._names: set[str] = set(earlier[0].data.metrics) if earlier else set()
        if earlier:
            self._id = earlier[0].info.run_id
            self.last_step = int(earlier[0].data.metrics.get("step", -1))
            client.update_run(self._id, "RUNNING")
            return
        run = client.create_run(experiment_id, tags={RUN_TAG: run_id, "rlhf.kind": kind}, run_name=name)
        self._id, self.last_step = run.info.run_id, -1
        settings = {key: value if isinstance(value, str) else to_json(value) for key, value in dotted(config).items()}
        client.log_batch(self._id, params=[Param(_mlflow_name(key), value) for key, value in settings.items()])

    def log(self, step: int, metrics: Metrics) -> None:
        from mlflow.entities import Metric

        now = int(time.time() * 1000)
        points = [Metric(self._free_name(name), value, now, step) for name, value in sorted(_numbers(metrics))]
        self._client.log_batch(self._id, metrics=[*points, Metric("step", step, now, step)])

    def close(self, ending: str) -> None:
        self._client.set_terminated(self._id, MLFLOW_STATUS[ending])

    def _free_name(self, metric: str) -> str:
        """The file store keeps a metric in a file of its name, so `a/b` and `a/b/c` cannot both be there."""
        name = _mlflow_name(metric)
        if self._is_file_store and name not in self._names:
            if any(name.startswith(f"{held}/") or held.startswith(f"{name}/") for held in self._names):
                name = name.replace("/", ".") if "/" in name else f"{name}.value"
            self._names.add(name)
        return name


def _numbers(metrics: Metrics) -> Iterator[tuple[str, float]]:
    """As in metrics.jsonl, what is not finite has no value."""
    for name, value in metrics.items():
        if name != "step" and value is not None and math.isfinite(value):
            yield name, float(value)


def _mlflow_name(name: str) -> str:
    """It refuses other characters, and users name some metrics themselves."""
    return re.sub(r"[^\w./ -]", "_", name)


# An offline run's file is a LevelDB log: blocks, and in them the pieces of records, each behind a header.
BLOCK_BYTES, HEADER_BYTES = 32768, 7
LAST_PIECES = (1, 4)


class WandbProgress:
    def __init__(self, folder: RunFolder, steps_done: int) -> None:
        self._folder = folder
        note = read_object(folder.wandb_progress_file)
        has_begun = folder.wandb.exists()  # The note is not flushed, so a power failure may take it.
        self.last_step: int = note.get("sent", steps_done if has_begun else -1)
        if note.get("file") and (file := folder.path / note["file"]).exists():
            # A kill loses the last steps that were sent, which were still in wandb's buffer.
            self.last_step = max([note["before"], *_steps_in(file)])
        self._note: Record = {"sent": self.last_step, "before": self.last_step, "file": "", "id": note.get("id")}

    def run_id(self, wanted: str) -> str:
        """The id that the run first had in wandb, so that it goes on there."""
        self._note["id"] = self._note["id"] or wanted
        return self._note["id"]

    def begin(self, offline_file: Path | None) -> None:
        if offline_file:
            self._note["file"] = os.path.relpath(offline_file.resolve(), self._folder.path.resolve())
        self.add(self.last_step)

    def add(self, step: int) -> None:
        self.last_step = self._note["sent"] = max(self.last_step, step)
        atomic.write_text(self._folder.wandb_progress_file, json.dumps(self._note), durable=False)


def _steps_in(file: Path) -> Iterator[int]:
    from wandb.proto.wandb_internal_pb2 import Record as WandbRecord

    for record in _whole_records(file.read_bytes()):
        for item in WandbRecord.FromString(record).history.item:
            if (item.key or ".".join(item.nested_key)) == "step":
                yield json.loads(item.value_json)


def _whole_records(data: bytes) -> Iterator[bytes]:
    """The file itself starts with a header too. A record that it ends inside is left out."""
    position, record = HEADER_BYTES, b""
    while True:
        if (room := -position % BLOCK_BYTES) < HEADER_BYTES:
            position += room
        start = position + HEADER_BYTES
        if start > len(data):
            return
        _checksum, length, kind = struct.unpack_from("<IHB", data, position)
        position = start + length
        record += data[start:position]
        if kind in LAST_PIECES and position <= len(data):
            yield record
            record = b""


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


class Mirrors:
    """Each starts with what it lacks of the steps so far, so it can be turned on when a run resumes."""

    def __init__(self, settings: LogConfig, folder: Path, config: Record, kind: Kind, run_id: str) -> None:
        self._logs: dict[str, MetricLog] = {}
        if settings.tensorboard:
            with self._surviving_failure("tensorboard"):
                self._logs["tensorboard"] = TensorBoardLog(RunFolder(folder).tensorboard)
        if settings.mlflow:
            with self._surviving_failure("mlflow"):
                name = redact(folder.resolve().name)
                self._logs["mlflow"] = MlflowLog(name, tracked_settings(config, kind), kind, run_id)
        if self._logs:
            for step, metrics in read_run(folder).by_step().items():
                self.log(step, metrics)

    def log(self, step: int, metrics: Metrics, *, is_addition: bool = False) -> None:
        """With `is_addition`, these metrics are new although their step is not."""
        for key, log in list(self._logs.items()):
            if is_addition or step > log.last_step:
                with self._surviving_failure(key):
                    log.log(step, metrics)

    def close(self, ending: str) -> None:
        for key, log in list(self._logs.items()):
            with self._surviving_failure(key):
                log.close(ending)

    @contextmanager
    def _surviving_failure(self, key: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self._logs.pop(key, None)
            logger.warning("log.%s failed and is now off; the run's folder still gets everything. (%s)", key, error)
