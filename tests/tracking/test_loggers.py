"""TensorBoard and MLflow, read back from local files by their real clients."""

import contextlib
import sys

import pytest
from mlflow import MlflowClient
from tensorboard.backend.event_processing.event_file_loader import LegacyEventFileLoader

from rlhf.cli.main import main
from rlhf.errors import Interrupted
from rlhf.runs.logs import read_run
from tests.support import supervised
from tests.tracking.runs import make_tracker

pytestmark = pytest.mark.usefixtures("no_report")
BOTH = {"log": {"tensorboard": True, "mlflow": True}}


@pytest.fixture(autouse=True)
def client(request, tmp_path, monkeypatch):
    """Of the file store, unless a test asks for SQLite, whose tables take seconds to make."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MLFLOW_ALLOW_FILE_STORE", "true")
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"{getattr(request, 'param', 'file://')}{tmp_path}/store")
    monkeypatch.setenv("MLFLOW_EXPERIMENT_NAME", tmp_path.name)
    return MlflowClient()


def in_tensorboard(folder, name):
    """Every point in the files, with none dropped as out of date."""
    events = [event for file in folder.glob("tensorboard/*") for event in LegacyEventFileLoader(str(file)).Load()]
    return [(event.step, value.simple_value) for event in events for value in event.summary.value if value.tag == name]


def only_run(client, tmp_path):
    (run,) = client.search_runs([client.get_experiment_by_name(tmp_path.name).experiment_id])
    return run


def in_mlflow(client, run, name):
    return sorted((point.step, point.value) for point in client.get_metric_history(run.info.run_id, name))


def test_a_run_that_turns_them_on_later_has_all_its_metrics_there(tiny_llama, tmp_path, client):
    folder = supervised.run("sft", tiny_llama, tmp_path / "my-run", train__steps=1)
    assert main(["resume", str(folder), "train.steps=2", "log.tensorboard=true", "log.mlflow=true"]) == 0
    history, run = read_run(folder), only_run(client, tmp_path)
    for name in set(history.metrics[-1]) - {"step"}:
        expected = list(history.series(name).items())
        assert in_mlflow(client, run, name) == expected
        assert in_tensorboard(folder, name) == [(step, pytest.approx(value)) for step, value in expected]
    assert (run.info.run_name, run.info.status, run.data.params["train.lr"]) == ("my-run", "FINISHED", "0.001")


@pytest.mark.parametrize("client", ["file://", pytest.param("sqlite:///", marks=pytest.mark.slow)], indirect=True)
def test_steps_that_are_taken_again_are_there_once(tmp_path, client, caplog):
    folder = tmp_path / "run"
    for attempt, (start, end) in enumerate([(0, 3), (1, 2), (0, 1), (1, 4)]):
        with pytest.raises(Interrupted), make_tracker(folder, start, total_steps=5, config=BOTH) as tracker:
            if not start:
                tracker.evaluation(0, {"eval/reward/mean": 0.5}, [])
            for step in range(start + 1, end + 1):
                tracker.step(step, {"attempt": attempt, "odd (%)": 1, "none": None, "nan": float("nan")}, [])
            raise Interrupted
    run = only_run(client, tmp_path)
    assert "failed" not in caplog.text and run.info.status == "KILLED"
    assert in_tensorboard(folder, "attempt") == [(1, 2), (2, 3), (3, 3), (4, 3)]
    assert in_mlflow(client, run, "attempt") == [(1, 0), (2, 0), (3, 0), (4, 3)]
    assert in_tensorboard(folder, "eval/reward/mean") == in_mlflow(client, run, "eval/reward/mean") == [(0, 0.5)]


def test_the_file_store_takes_a_metric_and_one_under_it(tmp_path, monkeypatch, caplog):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", "mlruns")
    for step in (1, 2):
        metrics = {"reward/a/failed": 0, "reward/a": step, "reward/b": 3 if step > 1 else None, "reward/b/failed": 1}
        tracker = make_tracker(tmp_path / "run", step - 1, config={"log": {"mlflow": True}})
        with tracker, contextlib.chdir(tmp_path / "run"):
            tracker.step(step, metrics, [])
    assert "log.mlflow failed" not in caplog.text
    client = MlflowClient()
    run = only_run(client, tmp_path)
    assert in_mlflow(client, run, "reward/a") == [(1, 1), (2, 2)]
    assert in_mlflow(client, run, "reward.a.failed") == [(1, 0), (2, 0)]
    assert in_mlflow(client, run, "reward.b") == [(2, 3)]


def test_one_that_fails_costs_a_warning_and_one_that_is_missing_is_refused(tmp_path, monkeypatch, caplog):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", "no-such-scheme://store")
    with make_tracker(tmp_path / "run", config=BOTH) as tracker:
        tracker.step(1, {"a": 1}, [])
    assert caplog.text.count("log.mlflow failed") == 1 and in_tensorboard(tmp_path / "run", "a") == [(1, 1)]

    monkeypatch.setitem(sys.modules, "tensorboard", None)
    assert main(["train", "log.tensorboard=true"]) == 2
    assert "pip install '.[tensorboard]'" in caplog.text
