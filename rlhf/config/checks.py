"""Checks a whole config: that it has what a run needs, and that every key which the user set has an effect."""

import re
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from typing import Any

from rlhf.config import secrets
from rlhf.config.diff import is_marked
from rlhf.config.interpolation import is_deferred
from rlhf.config.layers import MISSING, REMOVE, Deferred, Layer, RunsLayer
from rlhf.config.load import Request, compose, presets_of
from rlhf.config.schema.fields import FROM_PYTHON, PUBLIC
from rlhf.config.schema.inference import EvalConfig, GenerateConfig, ModelUseConfig, ScoredInferenceConfig
from rlhf.config.schema.keys import Key, dotted, find_type
from rlhf.config.schema.rewards import JudgeSource, only_compares, relative_sources
from rlhf.config.schema.stages import DpoConfig, StageConfig, SupervisedConfig, TrainConfig
from rlhf.config.validation import Config, to_dict
from rlhf.errors import UserError


def resolve(config: Config) -> Config:
    """Completes the config in place and returns it, or raises UserError."""
    assert isinstance(config, StageConfig | ModelUseConfig)
    secrets.restore(config)
    lacks_reward = isinstance(config, TrainConfig | EvalConfig) and not config.reward and not config.env.has_class
    example = "such as reward=math or reward.mine.path=file.py:function"
    if not config.model.name:
        also = f" So is reward, {example}." if lacks_reward else ""
        raise UserError(f"model.name is required: a hub id or a folder.{also}")
    config.resolve()
    has_teacher = isinstance(config, TrainConfig) and config.algo.distill.coef > 0
    if lacks_reward and not has_teacher:
        raise UserError(f"reward is required, {example}.")
    if isinstance(config, TrainConfig | ScoredInferenceConfig):
        _check_relative_rewards(config)
    return config


def _check_relative_rewards(config: TrainConfig | ScoredInferenceConfig) -> None:
    if not (names := relative_sources(config.reward)):
        return
    problem = f"reward.{names[0]} only compares the completions of one prompt"
    if isinstance(config, TrainConfig) and config.rollout.group_size == 1:
        raise UserError(f"{problem}, so rollout.group_size must be at least 2.")
    if isinstance(config, GenerateConfig) and config.needs_reward and config.generate.samples == 1:
        raise UserError(f"{problem}, so generate.samples must be at least 2.")
    if isinstance(config, EvalConfig) and only_compares(config.reward):
        is_judge = isinstance(config.reward[names[0]], JudgeSource)
        other = f", or set reward.{names[0]}.mode=score" if is_judge else ""
        raise UserError(f"{problem}, and so cannot measure a model. Add a source that scores each by itself{other}.")


def missing_inputs(config: object) -> list[str]:
    """The keys that name no file, though they must unless `rlhf.train` is handed the thing itself."""
    values = dotted(to_dict(config))
    keys = [key for key in values if re.fullmatch(r"reward\.[^.]+\.path", key) and values[key] is None]
    if isinstance(config, TrainConfig) and not config.data.train and not config.env.has_class:
        keys.append("data.train")
    for key, value in values.items():
        is_from_python = value == FROM_PYTHON or (isinstance(value, list) and FROM_PYTHON in value)
        if is_from_python and is_marked(key, PUBLIC) and key != "model.name":  # A model is saved, and then named.
            keys.append("data.eval" if key.startswith("data.eval.") else key)
    can_do_without_training_data = isinstance(config, EvalConfig) and config.data.held_out_sets
    return [key for key in keys if key != "data.train" or not can_do_without_training_data]


def require_inputs(config: object, given: Collection[str] = ()) -> None:
    for key in missing_inputs(config):
        if key not in given:
            source = "a file, a folder or a hub id"
            kinds = {"data.train": source, "data.eval": source, "env.path": "a class, as file.py:Name"}
            kinds["curriculum.path"] = kinds["env.path"]
            why = " The run was given it from Python, and so names no file." if key.startswith("env.") else ""
            raise UserError(f"{key} is required: {kinds.get(key, 'a function, as file.py:name')}.{why}")
    has_no_data = isinstance(config, TrainConfig) and not config.data.train and "data.train" not in given
    if isinstance(config, TrainConfig) and has_no_data and not (config.train.steps or config.train.budget):
        raise UserError(
            "train.steps is required, or train.budget, because without data.train there is no pass over "
            "the data to end."
        )


@dataclass(frozen=True)
class Rule:
    keys: str
    """Patterns of dotted keys, with spaces between them."""
    are_read: Callable[[Any], object]
    needs: str
    """What would make the run read them."""


def _loss(keys: str, name: str) -> Rule:
    """A user's own loss is given every setting."""
    patterns = " ".join(f"algo.loss.{key}" for key in keys.split())
    return Rule(patterns, lambda run: run.algo.loss.path or run.algo.loss.name == name, f"algo.loss.name={name}")


def _estimator(key: str, always: str, if_normalized: str = "") -> Rule:
    def is_read(run: TrainConfig) -> bool:
        estimator = run.algo.estimator
        names = f"{always} {if_normalized if estimator.normalize else ''}".split()
        return bool(estimator.path) or estimator.name in names

    normalized = f", or {' or '.join(if_normalized.split())} with normalize=true" if if_normalized else ""
    return Rule(f"algo.estimator.{key}", is_read, f"the estimator {' or '.join(always.split())}{normalized}")


def _dpo(keys: str, losses: str) -> Rule:
    return Rule(keys, lambda run: run.dpo.loss in losses.split(), f"dpo.loss={' or '.join(losses.split())}")


RULES = (
    Rule("teacher.* algo.distill.form", lambda run: run.algo.distill.coef, "algo=distill, or algo.distill.coef"),
    Rule("algo.distill.beta", lambda run: run.algo.distill.form == "vocabulary", "algo.distill.form=vocabulary"),
    Rule("algo.sft.*", lambda run: run.algo.sft.data, "algo.sft.data"),
    Rule("algo.warm_start.[!s]*", lambda run: run.algo.warm_start.steps, "algo.warm_start.steps"),
    Rule("curriculum.name", lambda run: not run.curriculum.path, "curriculum.path=null"),
    Rule("curriculum.revisits", lambda run: run.curriculum.is_adaptive, "curriculum.name=adaptive and no path"),
    Rule(
        "curriculum.by",
        lambda run: run.curriculum.is_adaptive or run.curriculum.hint_column,
        "curriculum.name=adaptive and no path, or hints",
    ),
    Rule("curriculum.pass_score", lambda run: run.curriculum.hint_column, "curriculum.hint_column"),
    Rule("critic.* algo.loss.value_clip", lambda run: run.algo.estimator.needs_critic, "a critic, as in algo=ppo"),
    _loss("clip_low clip_high dual_clip", "ppo"),
    _loss("cispo_*", "cispo"),
    _loss("sapo_*", "sapo"),
    _loss("dppo_*", "dppo"),
    Rule(
        "algo.loss.kwargs* algo.loss.needs_entropy algo.loss.mixes_rows",
        lambda run: run.algo.loss.path,
        "your own algo.loss.path",
    ),
    Rule("algo.estimator.kwargs*", lambda run: run.algo.estimator.path, "your own algo.estimator.path"),
    _estimator("lam", "ppo"),
    _estimator("shift_negative", "maxrl"),
    _estimator("normalize", "grpo reinforce_pp"),
    _estimator("eps", "gdpo maxrl", if_normalized="grpo reinforce_pp"),
    _estimator("std_correction", "gdpo", if_normalized="grpo reinforce_pp"),
    Rule("algo.kl.horizon", lambda run: run.algo.kl.target, "algo.kl.target"),
    Rule(
        "algo.kl.estimator",
        lambda run: run.algo.kl.placement == "loss" or run.algo.kl.estimator == "k3",
        "algo.kl.placement=loss",
    ),
    Rule(
        "algo.correction.level algo.correction.low algo.correction.high",
        lambda run: run.algo.correction.kind != "none",
        "algo.correction.kind=truncate or mask",
    ),
    Rule(
        "train.epochs",
        lambda run: not isinstance(run, SupervisedConfig) or not run.train.budget,
        "train.budget=null. Beside a budget, train.steps is what ends a run sooner",
    ),
    Rule("model.lora.*", lambda run: run.model.lora.rank or isinstance(run, ModelUseConfig), "a model.lora.rank"),
    Rule("score.overlong_penalty", lambda run: run.score.overlong_fraction, "score.overlong_fraction"),
    Rule("env.*", lambda run: run.env.is_set, "env.tools, env.mcp, env.path, env.name, env.agent or env.command"),
    Rule(
        "env.tools env.mcp* env.path env.name env.kwargs* env.max_observation_tokens",
        lambda run: not run.env.has_agent,
        "env.agent=null and env.command=null, since an agent brings its own tools",
    ),
    Rule("env.cwd", lambda run: run.env.command, "env.command"),
    Rule("rollout.vllm.*", lambda run: run.rollout.engine == "vllm", "rollout.engine=vllm"),
    Rule("rollout.vllm.concurrency rollout.vllm.timeout", lambda run: run.rollout.vllm.url, "a server's url"),
    Rule("rollout.cache_tokens", lambda run: run.rollout.engine == "builtin", "rollout.engine=builtin"),
    _dpo("dpo.label_smoothing", "sigmoid robust"),
    _dpo("dpo.length_normalize", "sigmoid robust ipo"),
    _dpo("dpo.desirable_weight dpo.undesirable_weight", "kto"),
)


def unread_keys(request: Request, runs: Mapping[str, Any], was_a_default: Callable[[str, object], bool]) -> list[str]:
    """A sentence on each key that the user set, and that none of the runs reads. A study's runs are named by arm."""
    problems = {}
    for is_typed, layers in ((False, request.files), (True, request.overrides)):
        for key, value, readers in _settings(layers, runs):
            name = ".".join(key)
            rules = [_unmet_rule(name, run) for run in readers]
            if not rules[0] or not all(rules) or value is REMOVE or _follows_a_key(value):
                continue
            if all(_asks_nothing(key, run, request, is_typed) for run in readers):
                continue
            if is_typed or not (was_a_default(name, value) or _files_would_read(name, type(readers[0]), request)):
                problems[name] = f"{name} has no effect {_where(readers)}: it needs {rules[0].needs}."
    return list(problems.values())


def is_read(key: str, run: object) -> bool:
    return _unmet_rule(key, run) is None


def _settings(layers: tuple[Layer, ...], runs: Mapping[str, Any]) -> Iterator[tuple[Key, object, list[Any]]]:
    """Each with the runs that it is meant for. What a run has stored is not the user's doing."""
    for layer in layers:
        for key, value in {} if isinstance(layer, RunsLayer) else layer.items():
            if key[:2] != ("compare", "arms"):
                yield key, value, list(runs.values())
            elif key[3:] and key[2] in runs:
                yield key[3:], value, [runs[key[2]]]


def _unmet_rule(name: str, run: object) -> Rule | None:
    for rule in RULES:
        applies = any(fnmatchcase(name, keys) for keys in rule.keys.split())
        if applies and find_type(type(run), tuple(name.split("."))) and not rule.are_read(run):
            return rule
    return None


def _follows_a_key(value: object) -> bool:
    """As `critic.lr: ${train.lr}` does, in a file that serves several algorithms."""
    return isinstance(value, Deferred) and value != MISSING and ":" not in value.text


def _asks_nothing(key: Key, run: object, request: Request, is_typed: bool) -> bool:
    """A key that is switched off does not. Nor does a file that only spells out a default, or a preset's value."""
    name = ".".join(key)
    value = dotted(to_dict(run)).get(name)
    default = dotted(to_dict(type(run)())).get(name)
    if value is None or value is False or (not value and not default):
        return True
    if is_typed or value == default:
        return not is_typed
    preset = presets_of(type(run), request).get(key, default)
    return is_deferred(preset) or value == preset


def _files_would_read(name: str, cls: type, request: Request) -> bool:
    """A file that sets `algo: ppo` and `critic.lr` may still be run with `algo=grpo`."""
    given = tuple({key: value for key, value in file.items() if value != MISSING} for file in request.files)
    with suppress(UserError):
        return is_read(name, compose(cls, replace(request, files=(), overrides=(*request.overrides, *given))))
    return False


def _where(runs: list[Any]) -> str:
    if isinstance(runs[0], DpoConfig):
        return f"on dpo.loss={','.join(dict.fromkeys(run.dpo.loss for run in runs))}"
    if isinstance(runs[0], TrainConfig):
        return f"under algo={','.join(dict.fromkeys(run.algo.name for run in runs))} with these keys"
    return "here"
