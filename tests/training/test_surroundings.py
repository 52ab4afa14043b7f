"""A run keeps its work when things change around it: the working directory, the hub's model, its evaluation or code."""

import json
import os
import shutil
from pathlib import Path

import datasets
import pytest
from huggingface_hub import constants
from safetensors.torch import load_file, save_file

from rlhf.cli.main import main
from rlhf.runs.folder import RunFolder, by_step
from rlhf.runs.lock import locked
from rlhf.runs.records import read_records
from tests.support.launch import ROOT
from tests.support.small_runs import train, untimed
from tests.training.marks import slow

pytestmark = pytest.mark.usefixtures("no_report")
SAMPLING = ["rollout.max_new_tokens=4", "reward.mine.path=reward.py:checksum", "reward.mine.in_process=true"]
SMALL = ["rollout.prompts_per_step=2", "rollout.group_size=3", "train.lr=0.01", "log.wandb.mode=disabled", *SAMPLING]
WANDERER = """
import os, shutil, tempfile
os.chdir(os.path.join(os.path.dirname(__file__), "elsewhere"))

class Game:
    def reset(self, seed=None):
        self.folder = tempfile.mkdtemp()
        os.chdir(self.folder)
        return "Say it.", {}

    def step(self, action):
        shutil.rmtree(self.folder)
        return "", sum(action.encode()) % 5, True, False, {}
"""


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    stored = ROOT / "tests/stored/format-1-last"
    for name in ("start", "adapter"):
        shutil.copytree(stored / name, tmp_path / name)
    for name in ("reward.py", "problems.csv"):
        shutil.copy(stored / name, tmp_path)
    (tmp_path / "elsewhere").mkdir()
    (tmp_path / "game.py").write_text(WANDERER)
    monkeypatch.chdir(tmp_path)
    return tmp_path


def test_an_environment_that_changes_directory_takes_nothing_with_it(project):
    game = ["env.path=game.py:Game", "env.isolate=false", "eval.max_prompts=2"]
    command = ["train", "model.name=start", *game, *SMALL, "checkpoint.every=1", "run.dir=run"]
    assert main([*command, "train.steps=1"]) == main([*command, "train.steps=2"]) == 0
    run = RunFolder(project / "run")
    assert Path.cwd() == project and run.has_final_model and list(by_step(run.checkpoints)) == [1, 2]
    assert len(untimed(run.path)) == 2 and run.record()["directory"] == str(project)
    assert run.experiment()[1]["model"]["name"] == "start"

    assert main(["eval", "run", "against=start", "run.dir=scores"]) == 0
    assert json.loads((project / "scores/eval.json").read_text())["names"] == {"model": "run", "against": "start"}
    assert main(["generate", "run", "generate.max_prompts=2", "generate.output=answers.jsonl"]) == 0
    assert json.loads((project / ".answers.jsonl.json").read_text())["prompts"] == 2
    assert list((project / "elsewhere").iterdir()) == []


@pytest.mark.slow
def test_a_callback_that_changes_directory_takes_nothing_with_it(project):
    run = train("start", "run", callbacks=[lambda *_: os.chdir(project / "elsewhere")])
    assert len(run.metrics) == 2 and RunFolder(project / "run").has_final_model
    assert list((project / "elsewhere").iterdir()) == []


def publish(project, commit, scale=1.0):
    """Makes a commit the newest of owner/model in the hub's cache, which is all of the hub that the tests see."""
    repository = project / "hub/models--owner--model"
    weights = shutil.copytree("start", repository / "snapshots" / commit) / "model.safetensors"
    save_file({name: one * scale for name, one in load_file(weights).items()}, weights, {"format": "pt"})
    (repository / "refs").mkdir(exist_ok=True)
    (repository / "refs/main").write_text(commit)


@pytest.mark.parametrize("start", ["owner/model", slow("adapter")])
def test_a_run_stays_with_the_commit_that_it_began_with(project, monkeypatch, start):
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(project / "hub"))
    settings = Path("adapter/adapter_config.json")
    settings.write_text(settings.read_text().replace('"start"', '"owner/model"'))
    publish(project, "a" * 40)
    models = [f"model.name={start}", "model.lora.rank=2", "algo=ppo", "critic.name=owner/model"]
    command = ["train", *models, "data.train=problems.csv", *SMALL]
    assert main([*command, "train.steps=2", "run.dir=whole"]) == main([*command, "train.steps=1", "run.dir=run"]) == 0
    assert RunFolder(Path("run")).record()["commits"] == {"owner/model@main": "a" * 40}

    publish(project, "b" * 40, scale=2.0)
    assert main(["fork", "run", "fork", "train.steps=2"]) == main([*command, "train.steps=2", "run.dir=run"]) == 0
    assert main(["export", "run", "exported"]) == 0
    expected = Path("whole/model/model.safetensors").read_bytes()
    for folder in ("run/model", "fork/model", "exported"):
        assert Path(folder, "model.safetensors").read_bytes() == expected, folder
    if start != "adapter":
        assert main(["export", "run", "lora", "--adapter"]) == 0
        assert json.loads(Path("lora/adapter_config.json").read_text())["revision"] == "a" * 40
        assert main([*command, "train.steps=1", "run.dir=new"]) == 0
        assert RunFolder(Path("new")).record()["commits"] == {"owner/model@main": "b" * 40}


def test_the_best_checkpoint_outlives_a_change_of_the_evaluation():
    def falling(prompts, **_):
        return [-len(evaluations.append(0) or evaluations)] if prompts == ["held out"] else list(range(len(prompts)))

    evaluations = []
    Path("eval.txt").write_text("held out\n")
    settings = {"data__eval": "eval.txt", "eval__every": 1, "checkpoint__every": 1, "checkpoint__keep": 1}
    train("start", "run", falling, **settings, train__steps=2)
    for steps in (4, 5):
        train("start", "run", falling, **settings, train__steps=steps, eval__temperature=0.5)
    assert list(by_step(Path("run/checkpoints"))) == [1, 3, 5]


@pytest.mark.slow
def test_the_best_checkpoint_outlives_a_change_of_the_rewards_scale():
    Path("eval.txt").write_text("held out\n")
    reward = "def score(completion_ids, **_):\n    return [{} + sum(ids) % 7 for ids in completion_ids]\n"
    command = ["train", "model.name=start", "data.train=problems.csv", "data.eval=eval.txt", *SMALL, "run.dir=run"]
    command += ["reward.mine.path=scaled.py:score", "eval.every=1", "checkpoint.every=1", "checkpoint.keep=1"]
    for steps, offset in ((1, 0), (2, 100)):
        Path("scaled.py").write_text(reward.format(offset))
        assert main([*command, f"train.steps={steps}"]) == 0
    assert list(by_step(Path("run/checkpoints"))) == [1, 2]


def test_a_run_stays_with_the_commit_of_its_data(monkeypatch):
    commits = {"a": ["one", "two"], "b": ["three", "four"]}

    def load_dataset(name, config, revision):
        return {"train": datasets.Dataset.from_dict({"prompt": commits[revision]})}

    monkeypatch.setattr(datasets, "load_dataset", load_dataset)
    for steps, newest in ((1, "a"), (2, "b")):
        monkeypatch.setattr("rlhf.runtime.hub._newest_data_commit", lambda _, newest=newest: newest)
        assert (
            main(["train", "model.name=start", "data.train=owner/rows", *SMALL, f"train.steps={steps}", "run.dir=run"])
            == 0
        )
    assert {row["prompt"] for row in read_records(Path("run/rollouts/step-000002.jsonl"))} == {"one", "two"}


@pytest.fixture
def run_on_a_server(monkeypatch):
    """Its forks are made, and not trained."""
    monkeypatch.setattr("rlhf.commands.train.train", lambda config: None)
    run = RunFolder(shutil.copytree(ROOT / "tests/stored/format-1-last/bf16", Path("run")))
    config = run.experiment()[1]
    config["rollout"]["engine"], config["rollout"]["vllm"]["url"] = "vllm", "http://parent.invalid"
    run.begin("train", config, {}, pins={})
    return run


@pytest.mark.parametrize(
    ("keys", "engine", "url"),
    [
        ([], "builtin", None),
        (["rollout.engine=vllm"], "vllm", None),
        (["rollout.vllm.url=http://own.invalid"], "vllm", "http://own.invalid"),
        (["rollout.vllm.url=http://parent.invalid"], "vllm", "http://parent.invalid"),
    ],
)
def test_a_fork_takes_its_parents_server_only_if_it_is_named(run_on_a_server, keys, engine, url):
    assert main(["fork", "run", "fork", *keys]) == 0
    rollout = RunFolder(Path("fork")).experiment()[1]["rollout"]
    assert (rollout["engine"], rollout["vllm"]["url"]) == (engine, url)


@pytest.mark.parametrize("url", ["http://parent.invalid/", "http://me:swordfish@parent.invalid"])
def test_a_fork_is_refused_the_server_of_a_live_parent(run_on_a_server, url, capsys):
    with locked(run_on_a_server):
        assert main(["fork", "run", "fork", f"rollout.vllm.url={url}"]) == 2
    assert "is sampling from that server" in capsys.readouterr().err and not Path("fork").exists()


@pytest.mark.parametrize(
    ("file", "key"),
    [
        slow("reward.py", "reward.mine"),
        ("scales/units.py", "reward.mine"),
        slow("tools.py", "env.tools.0"),
        slow("start/chat_template.jinja", "model.chat_template"),
    ],
)
def test_generate_does_not_go_on_after_its_code_has_changed(file, key, capsys):
    shutil.copy(ROOT / "tests/stored/format-1-last/tools.py", ".")
    Path("scales").mkdir()
    Path("scales/__init__.py").write_text("from . import units\n")
    Path("scales/units.py").write_text("SCALE = 1\n")
    Path("reward.py").write_text("import scales\n" + Path("reward.py").read_text())
    tools = ["env.tools=[tools.py:double]"] if file == "tools.py" else []
    command = ["generate", "start", "data.train=problems.csv", *SAMPLING, *tools, "generate.output=answers.jsonl"]
    assert main([*command, "generate.max_prompts=1"]) == 0

    before = Path(file).read_text()
    Path(file).write_text(before + "\n\nSCALE = 2\n")
    assert main([*command, "generate.max_prompts=2"]) == 2
    assert f"{key}: its content has changed" in capsys.readouterr().err
    assert len(read_records(Path("answers.jsonl"))) == 1

    Path(file).write_text(before)
    assert main([*command, "generate.max_prompts=2"]) == 0
    assert len(read_records(Path("answers.jsonl"))) == 2


@pytest.mark.slow
def test_a_reward_that_is_edited_during_a_sweep_stays_as_it_was_for_every_run():
    edits_itself = "open(__file__, 'w').write('def f(completions): return [7] * len(completions)')"
    Path("edited.py").write_text(f"def f(completions):\n    {edits_itself}\n    return [1] * len(completions)\n")
    keys = ["model.name=start", "data.train=problems.csv", *SMALL, "reward.mine.path=edited.py:f", "train.steps=1"]
    assert main(["train", "-m", *keys, "seed=1,2", "run.dir=sweep"]) == 0
    for run in map(RunFolder, sorted(Path("sweep").iterdir())):
        assert read_records(run.metrics_file)[0]["reward/mean"] == 1
        assert edits_itself in (run.code / "reward.mine/step-000001.py").read_text()
