"""Metrics and tables of completions in Weights & Biases. It never prompts, and its failures never end a run."""

import contextlib
import logging
import os
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from rlhf.config.schema import WandbConfig
from rlhf.tracking.console import plain
from rlhf.tracking.formatting import prompt_text
from rlhf.types import Record

logger = logging.getLogger(__name__)

TABLE_ROWS = 64
PATIENCE_SECONDS = 60


def _logged_in() -> bool:
    import wandb

    return wandb.run is not None or wandb.login(prompt=False, verify=False)


def choose_mode(mode: str) -> str:
    if mode == "auto" and os.environ.get("WANDB_MODE") in ("offline", "disabled"):
        return os.environ["WANDB_MODE"]
    if mode in ("offline", "disabled"):
        return mode
    with contextlib.suppress(ImportError):
        if _logged_in():
            return "online"
    if mode == "online":
        logger.warning("log.wandb.mode is online, but wandb has no login, so it is off. Run `wandb login`.")
    return "disabled"


class WandbLog:
    def __init__(self, settings: WandbConfig, folder: Path, config: dict[str, Any], kind: str, run_id: str) -> None:
        self._run: Any = None
        self._broken = False
        with self._surviving_failure():
            mode = choose_mode(settings.mode)
            if mode != "disabled":
                self._start(mode, settings, folder, config, kind, run_id)

    def _start(
        self, mode: Any, settings: WandbConfig, folder: Path, config: dict[str, Any], kind: str, run_id: str
    ) -> None:
        import wandb

        self._run = wandb.init(
            mode=mode,
            project=settings.project,
            name=settings.name or folder.resolve().name,
            group=settings.group,
            job_type=kind,
            dir=folder,
            config=config,
            allow_val_change=True,
            id=run_id,
            resume="allow" if mode == "online" else None,
            reinit="create_new",  # Leaves alone any run that the caller has open.
            settings=wandb.Settings(
                console="off", silent=True, init_timeout=PATIENCE_SECONDS, finish_timeout=PATIENCE_SECONDS
            ),
        )
        # wandb drops steps that go backwards, as they do after resuming, so its charts use a step of our own.
        self._run.define_metric("step")
        self._run.define_metric("*", step_metric="step")
        where = self._run.url if mode == "online" else f"offline; upload with `wandb sync {Path(self._run.dir).parent}`"
        logger.info("wandb: %s", where)

    def log(self, step: int, metrics: Mapping[str, Any], completions: Mapping[str, Sequence[Record]]) -> None:
        """`completions` holds records by the name of their table."""
        if self._run is None or self._broken:
            return
        with self._surviving_failure():
            tables = {name: _table(step, records) for name, records in completions.items() if records}
            self._run.log({"step": step, **metrics, **tables})

    def close(self, failed: bool) -> None:
        if self._run is not None:
            with self._surviving_failure():
                self._run.finish(exit_code=int(failed))

    @contextlib.contextmanager
    def _surviving_failure(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if not self._broken:
                logger.warning("wandb failed and is now off; the run's folder still gets everything. (%s)", error)
            self._broken = True


def _table(step: int, records: Sequence[Record]) -> Any:
    import wandb

    records = records[:TABLE_ROWS]
    sources = sorted({source for record in records for source in record["rewards"]})
    columns = ["step", "group", "prompt", "completion", "finish_reason", "score", *(f"reward/{s}" for s in sources)]
    rows = [
        [
            step,
            record["group"],
            plain(prompt_text(record["prompt"])),
            plain(record["completion"]),
            record["finish_reason"],
            record["score"],
            *(record["rewards"].get(source) for source in sources),
        ]
        for record in records
    ]
    return wandb.Table(columns=columns, data=rows)
