"""A run's metrics in TensorBoard and in MLflow. Each holds a step once, however often the run has taken it."""

import math
import os
import re
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Protocol
from urllib.parse import unquote, urlsplit

from rlhf.config.keys import dotted
from rlhf.runs.records import to_json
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
