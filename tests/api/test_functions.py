import functools
import re
from pathlib import Path
from types import SimpleNamespace

import pytest

import rlhf
from rlhf.config.checks import missing_inputs
from rlhf.config.schema.rewards import FunctionSource
from tests.support.launch import ROOT

MODEL = {"model.name": "m"}


def brevity(prompts, completions, **columns):
    return [-len(text) / 100 for text in completions]


@pytest.fixture
def train(no_preflight, monkeypatch):
    """`rlhf.train`, returning what it hands to the command."""
    monkeypatch.setattr("rlhf.commands.train.train", lambda config, **given: SimpleNamespace(config=config, **given))
    return rlhf.train


def test_every_public_name_exists():
    assert all(getattr(rlhf, name).__name__ == name and name in dir(rlhf) for name in rlhf.__all__)
    assert not hasattr(rlhf, "fit")


def test_the_manual_lists_exactly_the_public_names():
    table = (ROOT / "docs/guides/python.md").read_text(encoding="utf-8").partition("## Public names")[2]
    assert set(re.findall(r"`rlhf\.(\w+)`", table)) == set(rlhf.__all__)


def test_every_form_of_config_means_the_same(train, tmp_path):
    (tmp_path / "exp.yaml").write_text("{algo: ppo, model: {name: m}, reward: math, train: {lr: 1e-5}}")
    forms = [
        {"algo": "ppo", "model": {"name": Path("m")}, "reward": "math", "train": {"lr": 1e-5}},
        {"algo.name": "ppo", "model.name": "m", "reward": ["math"], "train.lr": 1e-5},
        ["algo=ppo", "model.name=m", "reward=math", "train.lr=1e-5"],
        tmp_path / "exp.yaml",
        str(tmp_path / "exp.yaml"),
    ]
    first, *others = [train(form, data=Path("d.csv")).config for form in forms]
    assert (first.data.train, first.algo.estimator.needs_critic, first.task) == ("d.csv", True, None)
    assert others == [first] * 4


def test_objects_reach_the_command_and_mark_the_config(train):
    rows, estimator, callback = [{"prompt": "a"}], lambda batch, settings: batch.scores, lambda step, metrics: None
    call = train(
        MODEL | {"reward.brevity.weight": 0.5}, data=rows, rewards=brevity, estimator=estimator, callbacks=callback
    )
    assert (call.rows, call.functions, call.estimator) == (rows, {"brevity": brevity}, estimator)
    assert call.callbacks == [callback]
    assert call.config.reward == {"brevity": FunctionSource(weight=0.5)}
    assert missing_inputs(call.config) == ["reward.brevity.path", "data.train", "algo.estimator.path"]


def test_a_list_of_files_is_sources_and_not_prompts(train):
    call = train(MODEL, data=["a.csv", Path("b.jsonl")], rewards=brevity)
    assert (call.config.data.train, call.rows) == (["a.csv", "b.jsonl"], None)


def test_functions_get_distinct_names(train):
    functions = [brevity, functools.partial(brevity, scale=2), lambda **_: [], lambda **_: []]
    call = train(MODEL, data=["a"], rewards=functions)
    assert list(call.config.reward) == ["brevity", "brevity_2", "function", "function_2"]
    assert list(call.functions.values()) == functions


def test_functions_replace_a_tasks_sources_but_join_those_that_the_config_names(train):
    assert list(train(rewards={"short": brevity}).config.reward) == ["short"]
    assert list(train({"reward": "length"}, rewards=brevity).config.reward) == ["length", "brevity"]
    assert list(train({"reward.length.weight": 2}, rewards=brevity).config.reward) == ["length", "brevity"]


@pytest.mark.parametrize(
    ("config", "arguments", "message"),
    [
        ({"train": {"stpes": 1}}, {}, "Did you mean train.steps"),
        ({}, {"data": ["a"], "rewards": brevity}, "model.name is required"),
        (MODEL, {"data": ["a"]}, "reward is required"),
        (MODEL | {"reward": "function"}, {"data": ["a"], "rewards": brevity}, "reward.function.path is required"),
        (MODEL, {"rewards": "math"}, "must be a function"),
        (MODEL, {"estimator": "ppo"}, "estimator must be a function"),
        (MODEL, {"callbacks": [None]}, "must be a function"),
        (3, {}, "config must be"),
    ],
)
def test_it_raises_where_the_command_exits(train, config, arguments, message):
    with pytest.raises(rlhf.UserError, match=message):
        train(config, **arguments)
