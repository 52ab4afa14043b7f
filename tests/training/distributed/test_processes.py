"""Several real processes over gloo run the same experiment as one."""

import json
import os
import shutil
import signal
import time
from unittest.mock import patch

import psutil
import pytest
import torch
import transformers

from rlhf.cli.main import main
from rlhf.runs.checkpoint.store import read_tensors
from rlhf.runtime.distributed.processes import Processes
from tests.support import oracle
from tests.support.launch import (
    ROOT,
    RUN_COMMANDS,
    Fork,
    finish,
    free_port,
    launch_commands,
    overrides,
    run_commands,
    start,
)
from tests.support.small_runs import PROMPTS, checksum, dump, settings, untimed
from tests.support.tiny import save_tiny

HERE = "tests.training.distributed.test_processes"
EXPERIMENTS = {
    "ppo": {"algo": "ppo", "train__minibatches": 2, "train__schedule": "linear", "algo__kl__target": 1.0},
    "grpo": {"algo": "grpo", "reward__judge__type": "model", "train__activation_checkpointing": True},
    # Fewer prompts than processes, and at most one group scored, so that some processes have no work of their own.
    "idle": {
        "algo": "rloo",
        "rollout__prompts_per_step": 2,
        "reward__mine__path": f"{HERE}:only_first",
        "data__shuffle": False,
    },
    "lora": {"algo": "ppo", "model__lora__rank": 2},
    "sft": {"algo": "rloo", "train__minibatches": 2, "algo__sft__coef": 0.3},
}
CASES = [(name, sharding) for name in EXPERIMENTS for sharding in ("ddp", "fsdp2")]


def only_first(prompts, completion_ids, **_):
    return [score if prompt == "a" else None for prompt, score in zip(prompts, checksum(completion_ids), strict=True)]


class Lab:
    def __init__(self, root):
        # Stored in 16 bits, as most models are, so that sharding has to cast it.
        self.root, self.model = root, save_tiny(root / "model", tie_word_embeddings=True, dtype=torch.bfloat16)
        self.scorer = save_tiny(
            root / "scorer", seed=1, auto_class=transformers.AutoModelForSequenceClassification, num_labels=1
        )
        (root / "prompts.txt").write_text("\n".join(PROMPTS))
        answers = [{"prompt": prompt, "completion": prompt[::-1]} for prompt in PROMPTS]
        (root / "answers.json").write_text(json.dumps(answers))

    def command(self, name, folder, **changes):
        common = {
            "data__train": str(self.root / "prompts.txt"),
            "reward__mine__path": "tests.support.small_runs:checksum",
            "rollout__prompts_per_step": 5,
            "train__lr": 1e-4,
            "train__micro_batch_tokens": 45,
            "checkpoint__every": 1,
        } | ({"reward__judge__name": self.scorer} if name == "grpo" else {})
        if name == "sft":
            common["algo__sft__data"] = str(self.root / "answers.json")
        if (EXPERIMENTS[name] | changes).get("algo") == "ppo":
            common["critic__name"] = self.scorer
        return ["train", *overrides(settings(self.model, self.root / folder, **common | EXPERIMENTS[name] | changes))]

    def alone(self, name):
        """The experiment's run on one process."""
        if not (self.root / name).exists():
            with patch("rlhf.tracking.tracker.write_report"):
                assert main(self.command(name, name)) == 0
        return self.root / name

    def first_step_of(self, source, target):
        """A copy of a run as it was after its first step."""
        copy = shutil.copytree(self.alone(source) if source in EXPERIMENTS else self.root / source, self.root / target)
        shutil.rmtree(copy / "checkpoints/step-000002")
        (copy / "summary.json").unlink()
        return str(copy)

    def assert_same(self, folder, name):
        found, expected = self.root / folder, self.alone(name)
        for step in (1, 2):
            samples = [[row["completion_ids"] for row in dump(run, step)] for run in (found, expected)]
            assert samples[0] == samples[1] and len({tuple(ids) for ids in samples[0]}) > len(samples[0]) / 2
            # Adam's first moment is a fixed multiple of the gradient, summed over the steps so far.
            for role in ("model", "critic") if name in ("ppo", "lora") else ("model",):
                states = [
                    read_tensors(run / f"checkpoints/step-{step:06}", f"{role}-optimizer") for run in (found, expected)
                ]
                moments = [
                    [tensor for key, tensor in sorted(dict(state).items()) if key.endswith(":exp_avg")]
                    for state in states
                ]
                assert oracle.relative_error(*moments) < 1e-5
        for row, expected_row in zip(untimed(found), untimed(expected), strict=True):
            assert row == pytest.approx(expected_row, abs=1e-4, rel=1e-4)


@pytest.fixture(scope="module")
def lab(tmp_path_factory):
    return Lab(tmp_path_factory.mktemp("processes"))


def test_processes_that_have_no_work_of_their_own_change_nothing(lab):
    run_commands(3, [lab.command("idle", "three-idle", train__sharding="ddp")])
    lab.assert_same("three-idle", "idle")


@pytest.fixture(scope="module")
def processes(lab):
    """Three divide some matrices evenly and others not. The launches further down have two."""
    count = 3
    commands = [lab.command(name, f"{name}-{sharding}-{count}", train__sharding=sharding) for name, sharding in CASES]
    commands += [
        ["resume", lab.first_step_of("ppo", f"resumed-{kind}-{count}"), f"train.sharding={kind}"]
        for kind in ("ddp", "fsdp2")
    ]
    commands.append(lab.command("lora", f"bf16-{count}", train__sharding="fsdp2", train__precision="bf16"))
    output = run_commands(count, commands)
    assert output.count("Model: ") == len(commands), "only one process reports"
    return count


@pytest.mark.slow
@pytest.mark.parametrize(("name", "sharding"), CASES)
def test_the_samples_and_the_gradient_are_those_of_one_process(lab, processes, name, sharding):
    lab.assert_same(f"{name}-{sharding}-{processes}", name)


@pytest.mark.slow
@pytest.mark.parametrize("sharding", ["ddp", "fsdp2"])
def test_a_checkpoint_resumes_on_another_number_of_processes(lab, processes, sharding, no_report):
    lab.assert_same(f"resumed-{sharding}-{processes}", "ppo")
    assert main(["resume", lab.first_step_of(f"ppo-{sharding}-{processes}", f"back-{sharding}-{processes}")]) == 0
    lab.assert_same(f"back-{sharding}-{processes}", "ppo")


@pytest.mark.slow
def test_bf16_and_lora_run_sharded(lab, processes):
    assert all(
        row["policy/grad_norm"] > 0 and row["policy/logprob_gap"] < 0.3
        for row in untimed(lab.root / f"bf16-{processes}")
    )


def count_shards(completion_ids, **_):
    """A reward that also reports how much of the weights this process holds."""
    import gc

    from torch.distributed.tensor import DTensor

    sharded = [thing for thing in gc.get_objects() if type(thing) is DTensor]
    share = sum(weight.to_local().numel() for weight in sharded) / max(sum(weight.numel() for weight in sharded), 1)
    return [{"score": score, "share": share} for score in checksum(completion_ids)]


def test_accelerate_launch_shards_as_its_config_says(lab):
    command = lab.command("ppo", "accelerate", reward__mine__path=f"{HERE}:count_shards")
    options = ["--num_processes", 2, "--mixed_precision", "no", "--main_process_port", free_port()]
    options += ["--config_file", ROOT / "configs/accelerate/fsdp2.yaml"]
    finish(Fork("accelerate.commands.launch", *options, RUN_COMMANDS, json.dumps([command])))
    for found, expected in zip(untimed(lab.root / "accelerate"), untimed(lab.alone("ppo")), strict=True):
        assert found.pop("reward/mine/share") == pytest.approx(0.5, abs=0.01)
        assert found == pytest.approx(expected, abs=1e-4, rel=1e-4)


def test_processes_that_read_different_content_are_refused(lab, monkeypatch, caplog):
    def with_another(self, own):
        return [own, own | {"model.name": "other"}] if isinstance(own, dict) and "model.name" in own else [own]

    monkeypatch.setattr(Processes, "gather", with_another)
    assert main(lab.command("ppo", "unequal")) == 2
    assert "model.name: the processes did not all read the same content" in caplog.text


def launch_two_nodes(lab, commands):
    """Each has a working folder and a cache of its own."""
    port, nodes = free_port(), []
    for node in (0, 1):
        home = lab.root / f"node-{node}"
        home.mkdir(exist_ok=True)
        where = {"cwd": home, "variables": {"HOME": str(home), "TMPDIR": str(home), "HF_HOME": str(home)}}
        nodes.append(launch_commands(commands, "--nnodes", 2, "--node-rank", node, processes=1, port=port, **where))
    return nodes


def test_two_nodes_run_the_same_experiment_without_a_shared_run_folder(lab):
    commands = [
        lab.command("ppo", "", run__dir="own", train__sharding="fsdp2"),
        ["resume", "resumed", "train.sharding=fsdp2"],
    ]
    lab.first_step_of("ppo", "node-0/resumed")
    for node in launch_two_nodes(lab, commands):
        finish(node)
    assert not any((lab.root / "node-1" / name).exists() for name in ("own", "resumed"))
    lab.assert_same("node-0/own", "ppo")
    lab.assert_same("node-0/resumed", "ppo")


@pytest.mark.slow
def test_two_nodes_run_the_same_experiment_under_ddp(lab):
    for node in launch_two_nodes(lab, [lab.command("grpo", "nodes-grpo", train__sharding="ddp")]):
        finish(node)
    lab.assert_same("nodes-grpo", "grpo")


def wait_for_step(step, folder, launcher):
    while not (folder / f"rollouts/step-{step:06}.jsonl").exists() and launcher.poll() is None:
        time.sleep(0.1)


@pytest.mark.slow
def test_when_one_process_dies_the_other_node_exits(lab):
    nodes = launch_two_nodes(lab, [lab.command("ppo", "dies", train__steps=100_000, checkpoint__every=0)])
    wait_for_step(1, lab.root / "dies", nodes[0])
    (worker,) = psutil.Process(nodes[1].pid).children()
    os.kill(worker.pid, signal.SIGKILL)
    outputs = [finish(node, code=1) for node in nodes]
    assert "Rank 1 on" in outputs[0] and "has died" in outputs[0]


@pytest.mark.slow
def test_fresh_processes_run_the_same_experiment_and_save_when_their_launcher_is_killed(lab):
    """The one launch that forks nothing, so its processes share no state, not even the order of a set of strings."""
    folder = lab.root / "orphans"
    command = lab.command("grpo", folder.name, train__steps=100_000, checkpoint__every=0)
    options = ["--config_file", ROOT / "configs/accelerate/one_machine.yaml", "--main_process_port", free_port()]
    launcher = start("accelerate.commands.launch", *options, "--num_processes", 2, "-m", "rlhf", *command)
    wait_for_step(2, folder, launcher)
    launcher.kill()
    assert "Stopped by the launcher's exit" in finish(launcher, code=-signal.SIGKILL)  # Their pipe closes as they exit.
    assert len(list((folder / "checkpoints").iterdir())) == 1
    for found, expected in zip(untimed(folder)[:2], untimed(lab.alone("grpo")), strict=True):
        assert found == pytest.approx(expected, abs=1e-4, rel=1e-4)
