import json
from pathlib import Path

import pytest
import yaml

from rlhf.config.layers import merge
from rlhf.config.schema.data import SourceConfig
from rlhf.config.schema.keys import dotted
from rlhf.config.schema.rewards import SOURCE_TYPES, FunctionSource, MathSource, ModelSource
from rlhf.config.schema.stages import TrainConfig
from rlhf.config.validation import build, to_dict
from rlhf.errors import UserError


def built(key, value):
    return build(TrainConfig, merge({tuple(key.split(".")): value}))


def test_a_config_survives_yaml_and_json():
    config = build(
        TrainConfig,
        {
            "data": {"train": ["a.csv", {"path": "b.csv", "weight": 2}]},
            "reward": {name: {} for name in SOURCE_TYPES},
            "score": {"clip": [-1, 1]},
            "model": {"revision": "123e456", "chat_template_kwargs": {"tools": ({"n": 1},)}},
        },
    )
    assert config.data.train == ["a.csv", SourceConfig(path="b.csv", weight=2.0)]
    assert config.score.clip == (-1.0, 1.0)
    assert build(TrainConfig, yaml.safe_load(yaml.safe_dump(to_dict(config)))) == config
    assert build(TrainConfig, json.loads(json.dumps(to_dict(config)))) == config


@pytest.mark.parametrize(
    ("key", "value", "expected"),
    [
        ("train.lr", "1e-5", 1e-5),
        ("train.lr", 1, 1.0),
        ("train.steps", 1e3, 1000),
        ("train.steps", "1e3", 1000),
        ("train.steps", 1e20, 10**20),
        ("seed", 2**63 - 1, 2**63 - 1),
        ("train.max_time", "90s", 90.0),
        ("train.max_time", "1.5h", 5400.0),
        ("train.max_time", "2d", 172800.0),
        ("train.max_time", "01:30:05", 5405.0),
        ("rollout.stop", "</answer>", ["</answer>"]),
        ("data.train", "a.csv", "a.csv"),
        ("data.train", Path("a.csv"), "a.csv"),
        ("data.chat", False, False),
        ("data.holdout", 5, 5),
        ("data.holdout", 0.1, 0.1),
        ("reward.model.label", "1", "1"),
        ("reward.model.label", 1, 1),
    ],
)
def test_values_take_their_keys_type(key, value, expected):
    result = dotted(to_dict(built(key, value)))[key]
    assert (result, type(result)) == (expected, type(expected))


@pytest.mark.parametrize(
    ("key", "value", "message"),
    [
        ("train.lr", float("nan"), "train.lr cannot be nan"),
        ("train.lr", "inf", "finite number"),
        ("train.lr", -1, "train.lr cannot be -1. Input should be greater than or equal to 0."),
        ("train.steps", 2.5, "integer"),
        ("train.steps", True, "integer"),
        ("train.steps", 10**400, "train.steps cannot be"),
        ("rollout.top_p", 1.5, "less than or equal to 1"),
        ("rollout.temperature", 0, "greater than 0"),
        ("data.train", 5, "a valid string or a valid list"),
        ("data.train", {"a.csv"}, "data.train cannot be"),
        ("algo.estimator.kwargs", {1: "a"}, "A name in algo.estimator.kwargs"),
        ("train.max_time", "12:00", "HH:MM:SS"),
        ("train.max_time", "", "HH:MM:SS"),
        ("data.shuffle", 1, "true or false"),
        ("data.shuffle", "yes", "true or false"),
        ("reward.math.weight", True, "reward.math.weight cannot be True"),
        ("data.train", [{"path": "a.csv", "wieght": 2}], "Did you mean data.train[0].weight?"),
        ("data.eval", {"hard": {"path": 5}}, "data.eval.hard.path cannot be 5"),
        ("algo.estimator.std_correction", True, "integer"),
        ("algo.kl.placement", "tokens", "'token', 'sequence', 'loss' or 'none'"),
        ("model.revision", 7, "quotes"),
        ("data.prompt_template", {"prompt": None}, "in quotes"),
        ("score.clip", [1, 2, 3], "at most 2 items"),
        ("rollout.stop_ids", [1, "a"], "rollout.stop_ids[1]"),
        ("algo.estimator.kwargs", {"f": print}, "algo.estimator.kwargs.f"),
        ("algo.estimator.kwargs", {"f": float("nan")}, "algo.estimator.kwargs.f"),
        ("model", "gpt2", "Write model.KEY=VALUE. Choose from: name,"),
        ("rollout.group_sise", 2, "Did you mean rollout.group_size?"),
        ("reward.maths", {}, "Did you mean math?"),
        ("reward.mine.weight", 2, "a type or a path"),
        ("reward.math.pattern", "x", "no key reward.math.pattern"),
    ],
)
def test_a_wrong_value_is_refused_by_name(key, value, message):
    with pytest.raises(UserError) as error:
        built(key, value)
    assert message in str(error.value)


def test_a_sources_type_is_given_or_follows_from_its_path_or_its_name():
    sources = {"math": {}, "format": {"path": "r.py:f"}, "liked": {"type": "model"}}
    rewards = build(TrainConfig, {"reward": sources}).reward
    assert [type(source) for source in rewards.values()] == [MathSource, FunctionSource, ModelSource]
