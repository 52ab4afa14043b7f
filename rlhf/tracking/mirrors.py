"""Keeps TensorBoard and MLflow level with the run's own log. Their failures never end a run."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from rlhf.config.schema import LogConfig
from rlhf.config.secrets import redact
from rlhf.runs.folder import RunFolder
from rlhf.runs.logs import read_run
from rlhf.tracking.metric_logs import MetricLog, MlflowLog, TensorBoardLog
from rlhf.tracking.settings import tracked_settings
from rlhf.types import Kind, Metrics, Record

logger = logging.getLogger(__name__)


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
