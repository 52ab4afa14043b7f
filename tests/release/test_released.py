"""Everything that a release has offered by name. Add to these lists at a release, and never take from them."""

import dataclasses
import inspect
import json
import re

import pytest
import yaml

import rlhf
from rlhf.cli.main import main
from tests.support import supervised
from tests.support.launch import overrides
from tests.support.small_runs import checksum, dump, train

FLAGS = {
    **dict.fromkeys(("train", "sft", "rm"), ("--config", "--config-dir", "-cd", "--cfg", "-c", "--multirun", "-m")),
    **dict.fromkeys(("check", "eval", "compare"), ("--config", "--config-dir", "-cd", "--cfg", "-c")),
    "resume": (),
    "export": ("--dtype", "--adapter"),
    "report": ("--output", "-o"),
}

# Each key has a value that the release took.
EVERY_COMMAND = {
    "seed": 3,
    "run.dir": "runs/a",
    "model.name": "a/model",
    "model.revision": "main",
    "model.trust_remote_code": True,
    "model.chat_template": "another/model",
    "model.chat_template_kwargs": {"enable_thinking": False},
    "model.lora.rank": 4,
    "model.lora.alpha": 16,
    "model.lora.targets": ["q_proj"],
    "model.fast_path": False,
    "model.compile": True,
    "data.train": ["a.csv", "b.csv"],
    "data.weights": [1, 2],
    "data.config": "main",
    "data.split": "train",
    "data.shuffle": False,
    "data.prompt_column": "question",
    "data.prompt_template": "Q: {prompt}",
    "data.system_prompt": "Be brief.",
    "data.chat": False,
    "train.micro_batch_tokens": 512,
    "train.precision": "bf16",
    "train.sharding": "fsdp2",
    "train.offload_frozen": True,
    "eval.max_prompts": 10,
}
TRAINING = {
    "train.steps": 7,
    "train.max_time": 90,
    "train.lr": 0.001,
    "train.schedule": "cosine",
    "train.warmup_steps": 2,
    "train.weight_decay": 0.1,
    "train.max_grad_norm": 2,
    "train.epochs": 2,
    "train.optimizer": "adamw",
    "train.activation_checkpointing": True,
    "train.check_memory": False,
    "eval.every": 5,
    "checkpoint.every": 5,
    "checkpoint.minutes": 10,
    "checkpoint.keep": 3,
    "log.wandb.mode": "offline",
    "log.wandb.project": "mine",
    "log.wandb.name": "first",
    "log.wandb.group": "trials",
}
SAMPLING = {
    "data.answer_column": "answer",
    "data.max_prompt_tokens": 100,
    "rollout.max_new_tokens": 64,
    "rollout.temperature": 0.7,
    "rollout.top_p": 0.9,
    "rollout.top_k": 40,
    "rollout.stop": ["END"],
    "rollout.stop_ids": [2],
    "rollout.cache_tokens": 4096,
    "rollout.cuda_graphs": False,
    "score.clip": [-1, 1],
    "score.truncated": "score",
    "score.truncation_penalty": 0.5,
    "score.overlong_fraction": 0.2,
    "score.overlong_penalty": 0.5,
    "eval.temperature": 0.5,
    "eval.samples": 2,
}
REINFORCEMENT = {
    "rollout.prompts_per_step": 4,
    "rollout.group_size": 4,
    "rollout.max_refills": 1,
    "train.minibatches": 2,
    "log.tokens": True,
    "critic.name": "a/critic",
    "critic.lr": 0.001,
    "critic.warmup_steps": 1,
    "algo.name": "ppo",
    "algo.estimator.name": "ppo",
    "algo.estimator.path": "mine.py:estimate",
    "algo.estimator.needs_critic": True,
    "algo.estimator.needs_groups": True,
    "algo.estimator.gamma": 0.9,
    "algo.estimator.lam": 0.8,
    "algo.estimator.eps": 0.001,
    "algo.estimator.std_correction": 0,
    "algo.estimator.normalize": False,
    "algo.estimator.kwargs": {"mine": 1},
    "algo.kl.coef": 0.1,
    "algo.kl.placement": "token",
    "algo.kl.estimator": "k3",
    "algo.kl.target": 6,
    "algo.kl.horizon": 100,
    "algo.loss.aggregation": "constant",
    "algo.loss.ratio": "token",
    "algo.loss.clip_low": 0.1,
    "algo.loss.clip_high": 0.3,
    "algo.loss.dual_clip": 3,
    "algo.loss.value_clip": 0.5,
    "algo.loss.entropy_coef": 0.01,
    "algo.whiten": False,
    "algo.whiten_std_correction": 0,
    "algo.recompute_logprobs": True,
}
SUPERVISED = {"train.batch_size": 8, "data.max_tokens": 100}
PAIRS = {"data.chosen_column": "good", "data.rejected_column": "bad", "data.separator": " | "}
KEYS = {
    **dict.fromkeys(("train", "check", "compare"), EVERY_COMMAND | TRAINING | SAMPLING | REINFORCEMENT),
    "sft": EVERY_COMMAND | TRAINING | SUPERVISED | {"data.completion_column": "answer"},
    "rm": EVERY_COMMAND | TRAINING | SUPERVISED | PAIRS,
    "eval": EVERY_COMMAND | SAMPLING | {"against": "another/model", "eval.pass_score": 0.5},
}
HELD_OUT = {"data.eval": "c.csv", "data.holdout": 0.1, "data.eval_split": "test"}  # They exclude each other.
DATA_SOURCE = {"path": "a/set", "weight": 2, "config": "a", "split": "b", "eval_split": "c", "columns": {"prompt": "q"}}

SOURCE = {"weight": 0.5, "clip": [0, 1]}
SERVER = {"url": "http://127.0.0.1:8000", "api_key_env": "MY_KEY", "timeout": 9, "retries": 1, "concurrency": 2}
REWARD_KEYS = {
    "function": {"path": "mine.py:score", "kwargs": {"a": 1}, "input": "messages", "timeout": 9, "in_process": True},
    "math": {"require_stop": True, "timeout": 9},
    "exact": {"ignore_case": True},
    "format": {"pattern": "^a", "timeout": 9},
    "length": {"target": 9},
    "model": {
        "name": "a/scorer",
        "revision": "main",
        "trust_remote_code": True,
        "label": "POSITIVE",
        "output": "logit",
        "include_prompt": False,
        "max_tokens": 99,
    },
    "http": SERVER,
    "judge": SERVER | {"model": "a/judge", "template": "Rate {completion}", "max_score": 5, "kwargs": {"seed": 1}},
}
CHOICES = {
    "task": "sentiment arithmetic gsm8k",
    "algo.name": "ppo rloo grpo reinforce_pp reinforce_pp_baseline dapo dr_grpo gspo trl_grpo trl_rloo",
    "algo.kl.placement": "token sequence loss",
    "algo.kl.estimator": "k3 k2 k3_weighted",
    "algo.loss.aggregation": "token_mean sequence_mean constant",
    "algo.loss.ratio": "token sequence_mean sequence_sum",
    "train.precision": "auto fp32 bf16",
    "train.sharding": "auto ddp fsdp2",
    "train.schedule": "constant linear cosine",
    "train.optimizer": "adamw adamw_8bit",
    "score.truncated": "score unscored",
    "log.wandb.mode": "auto online offline disabled",
    "reward.function.input": "auto text messages",
    "reward.model.output": "auto logit probability",
}

TRAIN_METRICS = """
    step reward/mean reward/std reward/mine reward/mine/failed kl/mean kl/coef completion/length completion/truncated
    batch/unscored batch/equal_groups batch/refills batch/drawn_reward
    policy/entropy policy/clip_fraction policy/grad_norm policy/logprob_gap policy/loss policy/lr policy/skipped_updates
    critic/loss critic/grad_norm critic/lr critic/skipped_updates critic/explained_variance
    time/step time/rollout time/forward time/reward time/update time/eval
    eval/reward/mean eval/reward/mine eval/completion/length eval/completion/truncated
"""
SUPERVISED_METRICS = "step train/loss train/grad_norm train/lr train/epoch train/skipped_updates eval/loss time/step"
SFT_METRICS = "train/tokens"
RM_METRICS = """
    train/accuracy eval/accuracy eval/accuracy_low eval/accuracy_high eval/longer_accuracy eval/confidence
    eval/calibration_error eval/length_correlation
"""
COMPLETION_FIELDS = """
    group prompt completion finish_reason score rewards
    prompt_ids completion_ids tokens logprobs sampler_logprobs ref_logprobs values advantages
"""
RUN_FILES = """
    config.yaml run.json metrics.jsonl rollouts/step-000001.jsonl evals/metrics.jsonl evals/step-000000.jsonl
    checkpoints/step-000002/manifest.json checkpoints/step-000002/state.json model/model.safetensors summary.json
    report.html
"""


def missing(names, present):
    return [name for name in names.split() if name not in present]


@pytest.fixture
def resolved(capsys, tmp_path, monkeypatch):
    """The config that a command prints for these keys."""
    monkeypatch.chdir(tmp_path)
    (tmp_path / "mine.py").touch()

    def config(command, keys, *arguments):
        assert main([command, *arguments, *overrides(keys), "--cfg", "job"]) == 0
        return yaml.safe_load(capsys.readouterr().out)

    return config


def assert_arrived(keys, config):
    for key, value in keys.items():
        found = config
        for name in key.split("."):
            found = found[name]
        assert found == value, key


@pytest.mark.parametrize("command", FLAGS)
def test_commands_and_their_flags(command, capsys):
    with pytest.raises(SystemExit, match="0"):
        main([command, "--help"])
    listed = re.findall(r"(?<![\w-])--?[a-z][\w-]*", capsys.readouterr().out)
    assert set(FLAGS[command]) <= set(listed)


@pytest.mark.parametrize("command", ["train", "check", "sft", "rm", "eval"])
def test_keys(command, resolved):
    reward = [] if command in ("sft", "rm") else ["reward=math"]
    assert_arrived(KEYS[command], resolved(command, KEYS[command], *reward))
    for key, value in HELD_OUT.items():
        config = resolved(command, {"model.name": "a/model", "data.train": "a/set", key: value}, *reward)
        assert_arrived({key: value}, config)


def test_names_since_0_2_0(resolved, capsys):
    keys = {"model.name": "a/model", "data.train": "a/set", "score.failed": "unscored", "log.wandb.samples": True}
    assert_arrived(keys, resolved("train", keys, "reward=math"))
    for command in ("eval", "chat", "generate", "gradients", "export"):
        with pytest.raises(SystemExit, match="0"):
            main([command, "--help"])
        assert "--trust" in capsys.readouterr().out


def test_keys_of_a_study(resolved):
    keys = {"compare.algos": ["ppo"], "compare.seeds": 5, "compare.arms.slow.train.lr": 1e-7}
    study = resolved("compare", KEYS["compare"] | keys, "reward=math")
    assert_arrived(KEYS["compare"], study["arms"]["ppo"])
    assert_arrived({"seeds": 5, "arms.slow.train.lr": 1e-7}, study)


def test_keys_of_conversations_and_of_one_data_source(resolved):
    keys = {"model.name": "a/model", "data.messages_column": "turns"}
    config = resolved("sft", keys | {"data.train": [DATA_SOURCE]})
    assert_arrived(keys, config)
    assert_arrived(DATA_SOURCE, config["data"]["train"][0])


@pytest.mark.parametrize("kind", REWARD_KEYS)
def test_keys_of_reward_sources(kind, resolved):
    source = {"type": kind} | SOURCE | REWARD_KEYS[kind]
    keys = {f"reward.mine.{name}": value for name, value in source.items()}
    assert_arrived(keys, resolved("train", keys, "task=sentiment"))


@pytest.mark.parametrize("key", CHOICES)
def test_the_choices_of_a_key(key, resolved):
    needed = ["task=sentiment", "reward.function.path=mine.py:score", "reward.model.name=a/scorer"]
    for choice in CHOICES[key].split():
        assert_arrived({key: choice}, resolved("train", {key: choice}, *needed))


def test_metrics_completions_and_files_of_train(tiny_llama, tmp_path):
    changes = {"algo": "ppo", "algo__recompute_logprobs": True, "rollout__max_refills": 1, "data__holdout": 1}
    run = train(tiny_llama, tmp_path, checksum, **changes)
    assert missing(TRAIN_METRICS, run.metrics[-1]) == []
    assert missing(COMPLETION_FIELDS, dump(run.folder, 1)[0]) == []
    assert missing(RUN_FILES, {str(path.relative_to(tmp_path)) for path in tmp_path.rglob("*")}) == []
    assert missing("format kind id command versions", json.loads((tmp_path / "run.json").read_text())) == []
    summary = json.loads((tmp_path / "summary.json").read_text())
    assert missing("steps planned_steps seconds peak_memory_gb", summary) == []
    assert run.model.config.vocab_size == len(run.tokenizer)


@pytest.mark.parametrize(("kind", "own_metrics"), [("sft", SFT_METRICS), ("rm", RM_METRICS)], ids=["sft", "rm"])
def test_metrics_of_supervised_runs(kind, own_metrics, tiny_llama, tmp_path, no_report):
    folder = supervised.run(kind, tiny_llama, tmp_path / "run")
    last_step = supervised.read_rows(folder / "metrics.jsonl")[-1]
    assert missing(f"{SUPERVISED_METRICS} {own_metrics}", last_step) == []


def test_python_names():
    assert missing("train Run Estimate EstimatorInput UserError TrainingError Interrupted", rlhf.__all__) == []
    assert all(issubclass(error, Exception) for error in (rlhf.UserError, rlhf.TrainingError, rlhf.Interrupted))
    parameters = inspect.signature(rlhf.train).parameters
    assert next(iter(parameters)) == "config" and missing("data rewards estimator callbacks", parameters) == []
    assert missing("metrics model tokenizer", dir(rlhf.Run)) == []


def test_what_an_estimator_is_given_and_returns():
    def starts_with(kind, names):
        """In this order, since a caller may give them by position."""
        fields = [field.name for field in dataclasses.fields(kind)]
        return fields[: len(names.split())] == names.split()

    assert starts_with(rlhf.Estimate, "advantages returns metrics")
    assert starts_with(
        rlhf.EstimatorInput, "scores scored groups mask token_rewards values logprobs ref_logprobs rewards columns"
    )
    methods = "trained with_peers group_mean center standardize rewards_with reward_to_go"
    assert missing(methods, dir(rlhf.EstimatorInput)) == []
