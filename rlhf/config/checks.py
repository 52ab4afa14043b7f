"""Defaults that depend on other keys, and the checks across keys."""

import re
from collections.abc import Collection
from pathlib import Path
from typing import Any

from rlhf.config.build import Config, suggest
from rlhf.config.rewards import FunctionSource, ModelSource
from rlhf.config.schema import StageConfig, TrainConfig
from rlhf.errors import UserError
from rlhf.plugins import split_path

ESTIMATORS_DIR = Path(__file__).parents[1] / "algo" / "estimators"  # Listed, not imported: they need torch.
FROM_PYTHON = "<python>"
"""`algo.estimator.path` of a run whose estimator was passed to `rlhf.train`."""
REWARD_METRICS = ("mean", "std")
NAME = re.compile(r"\w[\w-]*")


def resolve(config: Config) -> Config:
    """Completes the config in place and returns it, or raises UserError."""
    _check_model(config)
    if isinstance(config, TrainConfig):
        _resolve_train(config)
    else:
        config.resolve()  # type: ignore[attr-defined]
    if isinstance(config, StageConfig) and (config.train.optimizer, config.train.sharding) == ("adamw_8bit", "fsdp2"):
        raise UserError("train.optimizer=adamw_8bit cannot update sharded weights. Use adamw, or train.sharding=ddp.")
    if hasattr(config, "reward"):
        _check_rewards(config)
    return config


def missing_inputs(config: Any) -> list[str]:
    """The keys that name no file, though they must unless `rlhf.train` is handed the thing itself."""
    sources = getattr(config, "reward", {}).items()
    keys = [f"reward.{name}.path" for name, source in sources if isinstance(source, FunctionSource) and not source.path]
    if isinstance(config, TrainConfig):
        keys += [] if config.data.train else ["data.train"]
        keys += ["algo.estimator.path"] if config.algo.estimator.path == FROM_PYTHON else []
    return keys


def require_inputs(config: Any, given: Collection[str] = ()) -> None:
    for key in missing_inputs(config):
        if key not in given:
            what = "a file, a folder or a hub id" if key == "data.train" else "a function, as file.py:name"
            raise UserError(f"{key} is required: {what}.")


def _check_model(config: Any) -> None:
    if not config.model.name:
        no_reward = hasattr(config, "reward") and not config.reward
        also = " So is reward, such as reward=math or reward.mine.path=file.py:function." if no_reward else ""
        raise UserError(f"model.name is required: a hub id or a folder.{also}")


def _resolve_train(config: TrainConfig) -> None:
    if config.train.lr is None:
        config.train.lr = 1e-5 if config.model.lora.rank else 1e-6
    _check_estimator(config)
    if config.model.lora.dropout:
        raise UserError(
            "model.lora.dropout is for `rlhf sft` and `rlhf rm`. In `rlhf train` it would make the trained policy "
            "differ from the one that sampled, and so distort the ratio. Set model.lora.dropout=0."
        )
    rollout, kl = config.rollout, config.algo.kl
    if rollout.max_refills and rollout.group_size == 1:
        raise UserError(
            "rollout.max_refills replaces groups whose rewards are all equal, as every group of one is. "
            "Raise rollout.group_size, or set rollout.max_refills=0."
        )
    if config.train.minibatches > rollout.prompts_per_step:
        raise UserError(
            f"train.minibatches={config.train.minibatches} is more than rollout.prompts_per_step="
            f"{rollout.prompts_per_step}, and a minibatch holds whole groups. Lower the first or raise the second."
        )
    if kl.target is not None and kl.coef == 0:
        raise UserError(
            "algo.kl.target adapts algo.kl.coef by multiplying it, so it would stay 0. "
            "Give algo.kl.coef a starting value such as 0.01, or set algo.kl.target=null."
        )
    if "" in rollout.stop:
        raise UserError("rollout.stop holds an empty string, which would end every completion. For none, write [].")


def _check_estimator(config: TrainConfig) -> None:
    estimator = config.algo.estimator
    names = sorted(file.stem for file in ESTIMATORS_DIR.glob("[!_]*.py"))
    if estimator.path is None and estimator.name not in names:
        raise UserError(
            f"algo.estimator.name: there is no estimator {estimator.name!r}. {suggest(estimator.name, names)} "
            "One of your own goes in algo.estimator.path=file.py:function."
        )
    if estimator.path is not None and estimator.path != FROM_PYTHON:
        split_path(estimator.path, "algo.estimator.path")
    if estimator.path is None and estimator.name == "ppo" and not estimator.needs_critic:
        raise UserError("algo.estimator.name=ppo needs a critic. Use algo=ppo, or algo.estimator.needs_critic=true.")
    if estimator.needs_groups and config.rollout.group_size == 1:
        other = "algo.estimator.needs_groups=false" if estimator.path else "algo=ppo or algo=reinforce_pp"
        raise UserError(
            f"algo={config.algo.name} compares the completions of one prompt, so rollout.group_size must be at "
            f"least 2. For groups of one, use {other}."
        )


def _check_rewards(config: Any) -> None:
    if not config.reward:
        raise UserError("reward is required, such as reward=math or reward.mine.path=file.py:function.")
    config.score.check("score")
    for name, source in config.reward.items():
        if not NAME.fullmatch(name):
            raise UserError(f"reward: a source's name may hold only letters, digits, _ and -, not {name!r}.")
        if name in REWARD_METRICS:
            raise UserError(f"reward.{name} would share its metric reward/{name} with the whole score. Rename it.")
        if isinstance(source, ModelSource) and not source.name:
            raise UserError(f"reward.{name}.name is required: the reward model's hub id or folder.")
        source.check(f"reward.{name}")


def code_files(config: StageConfig) -> dict[str, Path]:
    """The user's own Python files that the config names, by key."""
    if not isinstance(config, TrainConfig):
        return {}
    paths = {
        f"reward.{name}": source.path for name, source in config.reward.items() if isinstance(source, FunctionSource)
    }
    paths["algo.estimator"] = config.algo.estimator.path
    files = {key: Path(path.rpartition(":")[0]).expanduser() for key, path in paths.items() if path}
    return {key: file for key, file in files.items() if file.suffix == ".py"}
