import pytest

from rlhf.errors import UserError
from rlhf.runs.logs import find_runs, read_run
from tests.tracking.runs import make_run, step_metrics


def test_a_live_run_is_read_up_to_its_last_whole_line(tmp_path):
    metrics = [step_metrics(1), step_metrics(2, reward=float("nan")), {"step": 3}, step_metrics(4)]
    make_run(tmp_path, {"seed": 7}, metrics, evals={0: ({"eval/reward/mean": 0.5}, [])})
    with (tmp_path / "metrics.jsonl").open("a") as file:
        file.write('{"step": 5, "reward/me')
    (tmp_path / "summary.json").write_text('{"ste')
    run = read_run(tmp_path)
    assert (run.kind, run.config, run.summary) == ("train", {"seed": 7}, {})
    assert run.series("reward/mean") == {1: 0.1, 4: 0.4}
    assert run.series("eval/reward/mean") == {0: 0.5}


def test_a_folder_of_runs_stands_for_its_runs(tmp_path):
    evals = {0: ({"eval/loss": 1.0}, [])}
    runs = [make_run(tmp_path / name, evals=evals) for name in ("study/ppo/seed-0", "sweep/2", "sweep/10")]
    (tmp_path / "study/config.yaml").write_text("seed: 0")
    assert find_runs([tmp_path]) == runs
    assert find_runs([runs[2], tmp_path / "study/../sweep/10", tmp_path / "study"]) == [runs[2], runs[0]]


def test_what_is_not_a_run_is_named(tmp_path):
    with pytest.raises(UserError, match="typo does not exist"):
        find_runs([tmp_path / "typo"])
    with pytest.raises(UserError, match="holds no run"):
        find_runs([tmp_path])
    with pytest.raises(UserError, match="not a run's folder"):
        read_run(tmp_path)
    (make_run(tmp_path) / "config.yaml").write_text("a: [")
    with pytest.raises(UserError, match=r"config\.yaml"):
        read_run(tmp_path)
