"""Everything that a run shows and records, behind one object."""

import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Self

from rlhf.config.schema import WandbConfig
from rlhf.errors import Interrupted
from rlhf.runs.folder import RunFolder
from rlhf.runs.history import read_run
from rlhf.runs.logs import RunLogs
from rlhf.tracking.console import say
from rlhf.tracking.display import Display, is_milestone, show_summary
from rlhf.tracking.report import write_report
from rlhf.tracking.wandb_log import WandbLog
from rlhf.types import Kind, Metrics, Record

logger = logging.getLogger(__name__)

WANDB_TABLES_PER_RUN = 20


class Tracker:
    """Made by the main process alone. Whatever the folder holds past `start_step`, the steps done, is removed."""

    def __init__(
        self,
        folder: Path,
        config: Record,
        wandb: WandbConfig,
        *,
        kind: Kind,
        total_steps: int,
        start_step: int,
        run_id: str,
    ) -> None:
        self.folder = folder
        self.total_steps = total_steps
        self._report_file = RunFolder(folder).report_file
        self._files = RunLogs(folder, start_step)
        self._wandb = WandbLog(wandb, folder, config, kind, run_id)
        self._display = Display(kind, total_steps, start_step)

    def __enter__(self) -> Self:
        self._display.start()
        return self

    def __exit__(self, _type: object, error: BaseException | None, _traceback: object) -> None:
        self._display.stop()
        try:
            write_report([self.folder], self._report_file)
        except Exception as failure:
            logger.warning("Could not write the report (%s). `rlhf report %s` tries again.", failure, self.folder)
        self._wandb.close(failed=error is not None and not isinstance(error, Interrupted))

    def evaluation(self, step: int, metrics: Metrics, records: Sequence[Record]) -> None:
        """Step 0 is before training."""
        self._files.add_evaluation(step, metrics, records)
        # A later evaluation's metrics reach wandb with their step's.
        self._wandb.log(step, metrics if step == 0 else {}, {"eval/completions": records})
        self._display.evaluation(step, metrics)

    def step(self, step: int, metrics: Metrics, records: Sequence[Record]) -> None:
        """Comes after the step's evaluation, whose results `metrics` includes."""
        self._files.add_step(step, metrics, records)
        table_due = is_milestone(step, self.total_steps, WANDB_TABLES_PER_RUN)
        self._wandb.log(step, metrics, {"completions": records} if table_due else {})
        self._display.step(step, metrics)

    def sync(self) -> None:
        """Comes before a checkpoint."""
        self._files.sync()

    def finish(self, model_folder: Path | None) -> None:
        self._display.stop()
        show_summary(read_run(self.folder))
        if model_folder is not None:
            say(f"Model:  {model_folder}")
        say(f"Report: {self._report_file}")
