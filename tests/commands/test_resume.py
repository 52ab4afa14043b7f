"""A run whose config has relative paths opens from any directory, and remembers the code that it ran with."""

import json
import shutil
import sys
from pathlib import Path

import pytest

from rlhf.cli.main import main
from tests.support.small_runs import untimed

pytestmark = pytest.mark.usefixtures("no_report")
REWARD = "def score(completion_ids, **_):\n    return [sum(ids) % 7 / 7 for ids in completion_ids]\n"
ESTIMATOR = "def estimate(batch, settings):\n    return batch.scores\n"
SETTINGS = [
    *("model.name=start", "data.train=prompts.txt", "reward.mine.path=reward.py:score", "reward.mine.in_process=true"),
    *("rollout.prompts_per_step=2", "rollout.group_size=2", "rollout.max_new_tokens=3", "log.wandb.mode=disabled"),
    "train.steps=1",
]


@pytest.fixture
def project(tiny_llama, tmp_path, monkeypatch):
    project = tmp_path / "project"
    shutil.copytree(tiny_llama, project / "start")
    (project / "prompts.txt").write_text("one\ntwo\n")
    (project / "reward.py").write_text(REWARD)
    (project / "mine.py").write_text(ESTIMATOR)
    monkeypatch.chdir(project)
    return project


@pytest.mark.parametrize("run_dir", ["runs/a", pytest.param("../outside", marks=pytest.mark.slow)])
def test_resume_export_and_eval_work_from_elsewhere(run_dir, project, tmp_path, monkeypatch):
    assert main(["train", *SETTINGS, f"run.dir={run_dir}"]) == 0
    run = Path(run_dir).resolve()
    monkeypatch.chdir(tmp_path)
    for steps in (2, 3):
        assert main(["resume", str(run.relative_to(tmp_path)), f"train.steps={steps}"]) == 0
    assert len(untimed(run)) == 3 and Path.cwd() == tmp_path
    assert main(["export", str(run), "out"]) == main(["eval", str(run), "run.dir=scores"]) == 0
    assert main(["eval", str(run / "checkpoints/step-000003"), "run.dir=more scores"]) == 0
    assert (tmp_path / "out/model.safetensors").exists() and (tmp_path / "scores/eval.json").exists()


@pytest.mark.parametrize("path", ["reward.py:score", pytest.param("reward:score", marks=pytest.mark.slow)])
def test_another_project_s_files_of_the_same_names_are_not_taken(path, project, tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(sys, "path", [*sys.path])
    sys.modules.pop("reward", None)  # Another test's.
    assert main(["train", *SETTINGS, f"reward.mine.path={path}", "run.dir=../run"]) == 0
    monkeypatch.chdir(shutil.copytree(project, tmp_path / "other"))
    Path("reward.py").write_text("raise SystemExit")
    assert main(["resume", "../run", "train.steps=2"]) == 0
    sys.modules.pop("reward", None)
    assert (tmp_path / "run/code/reward.mine/step-000001.py").read_text() == REWARD
    assert "has changed" not in caplog.text


@pytest.mark.slow
def test_a_project_that_has_moved_is_found_without_a_record(project, tmp_path, monkeypatch):
    assert main(["train", *SETTINGS, "run.dir=runs/a"]) == 0
    record = json.loads(Path("runs/a/run.json").read_text())
    del record["directory"]  # As the first release wrote it.
    Path("runs/a/run.json").write_text(json.dumps(record))
    monkeypatch.chdir(tmp_path)
    project.rename("moved")
    assert main(["resume", "moved/runs/a", "train.steps=2"]) == 0


def test_a_study_resumes_from_elsewhere(project, tmp_path, monkeypatch):
    monkeypatch.setattr("rlhf.commands.compare.write_report", lambda *_, **__: None)
    assert main(["compare", *SETTINGS, "compare.algos=[rloo]", "compare.seeds=1", "run.dir=../study"]) == 0
    monkeypatch.chdir(tmp_path)
    assert main(["resume", "study", "compare.seeds=2"]) == 0
    assert (tmp_path / "study/rloo-seed1/summary.json").exists()


def test_a_run_keeps_its_code_and_says_when_that_changes(project, caplog):
    assert main(["train", *SETTINGS, "algo.estimator.path=mine.py:estimate", "run.dir=run"]) == 0
    assert main(["resume", "run", "train.steps=2"]) == 0
    assert "has changed" not in caplog.text
    Path("reward.py").write_text(REWARD.replace("7", "5"))
    assert main(["resume", "run", "train.steps=3"]) == 0
    assert f"reward.mine: {project / 'reward.py'} has changed since step 2" in caplog.text
    assert {str(path): path.read_text() for path in Path("run/code").rglob("*.py")} == {
        "run/code/algo.estimator/step-000001.py": ESTIMATOR,
        "run/code/reward.mine/step-000001.py": REWARD,
        "run/code/reward.mine/step-000003.py": REWARD.replace("7", "5"),
    }
