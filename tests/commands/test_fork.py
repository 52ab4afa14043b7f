import shutil

import pytest
import torch
import yaml
from safetensors.torch import load_file

from rlhf.cli.main import main
from rlhf.runs.checkpoint.manifest import read_state
from rlhf.runs.logs import read_run
from tests.support import small_runs, supervised
from tests.support.launch import overrides
from tests.support.small_runs import PROMPTS, dump, optimizer_steps, settings, untimed
from tests.support.supervised import PAIRS, write_rows

pytestmark = pytest.mark.usefixtures("no_report")
EVERY_STEP = {"checkpoint__every": 1, "checkpoint__keep": 9, "train__steps": 3}


def train(model, folder, **changes):
    data = {"data.train": write_rows(folder.parent / "prompts.jsonl", PROMPTS), "data.holdout": 1}
    values = (
        settings(model, folder, **EVERY_STEP | changes)
        | data
        | {"reward.mine.path": "tests.support.small_runs:checksum"}
    )
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("rlhf.tracking.tracker.write_report", lambda *_: None)
        assert main(["train", *overrides(values)]) == 0
    return folder


def fork(parent, target, *arguments, step=1, code=0):
    assert main(["fork", str(parent), str(target), "--step", str(step), *arguments]) == code
    return target


def snapshot(folder):
    return {file: (file.stat().st_mtime_ns, file.is_file() and file.read_bytes()) for file in folder.rglob("*")}


def tensors(run):
    files = [*run.glob("checkpoints/step-000003/*.safetensors"), run / "model/model.safetensors"]
    return {file.name: file.read_bytes() for file in files}


def config_of(run):
    return yaml.safe_load((run / "config.yaml").read_text())


@pytest.fixture(scope="module")
def ppo(tiny_llama, tmp_path_factory):
    """With all that a checkpoint holds: a critic, an adaptive coefficient, a decay, and a batch in flight."""
    changes = {"algo": "ppo", "algo__kl__target": 0.01, "algo__kl__horizon": 20, "train__schedule": "linear"}
    folder = train(tiny_llama, tmp_path_factory.mktemp("fork") / "ppo", rollout__lag=1, **changes)
    before = snapshot(folder)
    yield folder
    assert snapshot(folder) == before


def test_with_no_change_it_ends_in_its_parents_bits(ppo, tmp_path):
    child = fork(ppo, tmp_path / "child")
    assert len(tensors(ppo)) == 5 and tensors(child) == tensors(ppo)
    assert untimed(child) == untimed(ppo) and read_run(child).evals == read_run(ppo).evals
    assert sorted(file.name for file in (child / "rollouts").iterdir()) == ["step-000002.jsonl", "step-000003.jsonl"]

    fork(ppo, child, "train.steps=4")  # The same command goes on with it.
    assert [row["step"] for row in untimed(child)] == [1, 2, 3, 4]


@pytest.mark.parametrize(
    "kind", ["sft", pytest.param("rm", marks=pytest.mark.slow), pytest.param("dpo", marks=pytest.mark.slow)]
)
def test_so_does_any_other_kind_of_run(kind, tiny_llama, tmp_path):
    rows = None if kind == "sft" else PAIRS
    parent = supervised.run(kind, tiny_llama, tmp_path / "parent", rows, train__batch_size=2, **EVERY_STEP)
    assert tensors(fork(parent, tmp_path / "same")) == tensors(parent)

    other = fork(parent, tmp_path / "other", "data.system_prompt=Hi", "train.batch_size=1", step=2)
    stage = read_state(other / "checkpoints/step-000003")["stage"]
    assert kind != "rm" or stage["format"]["system_prompt"] == "Hi"
    assert [row["step"] for row in read_run(other).evals] == [3]


@pytest.mark.slow
def test_from_ppo_to_another_estimator_and_back(ppo, tmp_path):
    with optimizer_steps() as steps:
        grpo = fork(ppo, tmp_path / "grpo", "algo=grpo")
    algo = config_of(grpo)["algo"]
    assert (algo["estimator"]["name"], algo["whiten"], algo["kl"]["target"]) == ("grpo", False, 0.01)
    assert len(steps) == 2 and not list(grpo.glob("checkpoints/*/critic-*"))
    stored = load_file(ppo / "checkpoints/step-000001/model-weights-000.safetensors")
    assert all(any(torch.equal(weight, one) for one in stored.values()) for weight in steps[0][0])
    ours, theirs = dump(grpo, 2), dump(ppo, 2)
    assert [one["completion_ids"] for one in ours] == [one["completion_ids"] for one in theirs]
    assert [one["advantages"] for one in ours] != [one["advantages"] for one in theirs]

    back = fork(grpo, tmp_path / "back", "algo=ppo", "train.steps=5", "critic.warmup_steps=3", step=2)
    assert not any(any(one["values"]) for one in dump(back, 3)) and any(dump(back, 4)[0]["values"])
    # Only the critic learns in step 3. The policy's decay then runs over the two steps that are left.
    assert [row.get("policy/lr") for row in untimed(back)[2:]] == [None, 1e-3, 5e-4]


def test_other_data_rewards_and_coefficient_start_anew_from_another_directory(tiny_llama, tmp_path, monkeypatch):
    (tmp_path / "project").mkdir()
    monkeypatch.chdir(tmp_path / "project")
    shutil.copytree(tiny_llama, "model")
    train("model", tmp_path / "project/run", algo__kl__target=0.01, rollout__lag=1, data__shuffle=False)
    monkeypatch.chdir(tmp_path)
    write_rows(tmp_path / "new.jsonl", list("stuvwxyz"))
    changes = [
        "data.train=new.jsonl",
        "data.holdout=null",
        "reward=length",
        "reward.length.target=3",
        "algo.kl.coef=0.5",
    ]
    child = fork("project/run", tmp_path / "child", *changes)
    assert [one["prompt"] for one in dump(child, 2)[::3]] == list("stuv")
    assert untimed(child)[1]["kl/coef"] == 0.5 and list(dump(child, 2)[0]["rewards"]) == ["length"]
    assert main(["export", "child/checkpoints/step-000001", "exported"]) == 0


@pytest.mark.slow
def test_a_fork_of_a_forks_first_checkpoint_goes_on_as_that_fork_did(ppo, tmp_path):
    data = write_rows(tmp_path / "new.jsonl", list("stuvwxyz"))
    child = fork(ppo, tmp_path / "child", f"data.train={data}", "algo.kl.coef=0.5")
    grandchild = fork(child, tmp_path / "grandchild")
    assert untimed(grandchild) == untimed(child) and tensors(grandchild) == tensors(child)


@pytest.mark.slow
def test_another_first_set_is_another_experiment(tiny_llama, tmp_path, caplog):
    """The first set's figures have the plain names, and pick the best checkpoint."""
    one, two = (write_rows(tmp_path / f"{name}.jsonl", [name]) for name in ("one", "two"))
    values = settings(tiny_llama, tmp_path / "run", **EVERY_STEP) | {
        "reward.mine.path": "tests.support.small_runs:checksum"
    }
    assert main(["train", *overrides(values), f"data.train={one}", f"data.eval.a={one}", f"data.eval.b={two}"]) == 0
    swapped = f"data.eval={{b: {two}, a: {one}}}"
    assert main(["resume", str(tmp_path / "run"), "train.steps=4", swapped]) == 2
    assert 'data.eval: ["a", "b"] in the run, ["b", "a"] now' in caplog.text
    assert [row["step"] for row in read_run(fork(tmp_path / "run", tmp_path / "child", swapped)).evals] == [3]


@pytest.mark.parametrize(
    ("arguments", "step", "problem"),
    [
        (["model.lora.rank=2"], 1, "cannot change model.lora.rank"),
        (["model.name=other"], 1, "cannot change model.name"),
        (["run.dir=x"], 1, "Leave run.dir out"),
        ([], 7, "It has those of 1, 2, 3"),
        (["algo=rloo"], 3, "Set train.steps above 3"),
        (["data.train=missing.csv"], 1, "no file or folder 'missing.csv'"),
    ],
)
def test_a_refused_fork_leaves_nothing(ppo, tmp_path, caplog, arguments, step, problem):
    fork(ppo, tmp_path / "child", *arguments, step=step, code=2)
    assert problem in caplog.text and not list(tmp_path.iterdir())


def test_it_writes_over_nothing(ppo, tiny_llama, tmp_path, caplog):
    other = small_runs.train(tiny_llama, tmp_path / "other", train__steps=1).folder
    before = snapshot(other)
    for target in (other, ppo, ppo / "inside"):
        fork(ppo, target, code=2)
    fork(other, tmp_path / "new", code=2)
    assert snapshot(other) == before and "reward.mine.path, data.train from Python" in caplog.text
