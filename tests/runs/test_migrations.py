"""An earlier release's folders keep the values that they had. Nothing here trains: tests/test_stored*.py do that."""

import json
import shutil
from pathlib import Path

import pytest
import yaml

from rlhf.cli.main import main
from rlhf.config.checks import resolve
from rlhf.config.load import Request, compose
from rlhf.config.overrides import parse_overrides
from rlhf.config.schema.keys import dotted, find_type
from rlhf.config.schema.stages import TrainConfig
from rlhf.config.validation import build, to_dict
from rlhf.runs import migrations
from rlhf.runs.checkpoint.manifest import read_state
from rlhf.runs.folder import RunFolder
from rlhf.runs.logs import read_run
from rlhf.runs.migrations import DEFAULTS, Default, upgrade_config
from rlhf.runs.migrations.pins import pinned_values, with_values
from rlhf.runs.records import FORMAT
from rlhf.runs.results import StudyFolder
from tests.support.launch import ROOT

STORED = ROOT / "tests/stored"
KIND = "algo.correction.kind"


@pytest.fixture
def old_run(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(STORED / "format-1", tmp_path / "stored"))
    return RunFolder(Path("run"))


def same_command(run, *more):
    """The config that the run's command gives today."""
    overrides = parse_overrides(TrainConfig, [*run.record()["command"][2:], *more])
    return to_dict(compose(TrainConfig, Request((), (overrides,))))


@pytest.mark.parametrize("default", [one for listed in DEFAULTS.values() for one in listed], ids=lambda one: one.key)
def test_each_line_of_the_table_names_a_key(default):
    classes = migrations.STORED_CONFIGS.values()
    assert any(find_type(cls, tuple(default.key.split("."))) for cls in classes)
    assert default.was != default.now


@pytest.mark.parametrize(
    ("change", "kind"),
    [
        ({}, "none"),
        ({"rollout.lag": 1}, "auto"),
        ({"rollout.engine": "vllm"}, "auto"),
        ({"algo.recompute_logprobs": True}, "auto"),
        ({KIND: "mask"}, "mask"),
    ],
)
def test_auto_was_no_correction_where_the_trainer_sampled_for_itself(change, kind):
    stored = with_values(yaml.safe_load((STORED / "format-1-later/lag/config.yaml").read_text()), {"rollout.lag": 0})
    stored = with_values(stored, change)
    assert dotted(upgrade_config("train", stored, 1)[0])[KIND] == kind
    assert upgrade_config("train", stored, FORMAT) == (stored, {})


@pytest.mark.parametrize(
    ("command", "old"),
    [
        ("algo=dppo", {"algo.kl.coef": 0.15, "algo.estimator.normalize": True, "algo.loss.aggregation": "token_mean"}),
        ("algo.loss.name=dppo algo.loss.dppo_divergence=kl", {}),
        ("algo=cispo", {"rollout.max_refills": 0, "score.overlong_fraction": 0.0}),
        ("algo=maxrl", {"algo.estimator.eps": 1e-8, "algo.estimator.shift_negative": False}),
        ("algo=gspo", {KIND: "auto"}),
        ("algo=trl_rloo", {KIND: "auto"}),
    ],
)
def test_a_changed_recipe_goes_on_with_the_values_that_it_had(command, old):
    given = to_dict(resolve(compose(TrainConfig, Request((), (parse_overrides(TrainConfig, command.split()),)))))
    old = old | {"algo.loss.dppo_delta": 0.2}
    stored, pins = upgrade_config("train", with_values(given, old), 1)
    assert pinned_values(pins, stored, given).items() >= old.items()


def test_a_new_key_and_a_changed_default_get_their_old_values_but_a_chosen_value_stays(monkeypatch):
    table = [Default("reward.*.weight", was=3.0, now=1.0), Default("algo.kl.horizon", was=5, now=10000)]
    monkeypatch.setitem(DEFAULTS, 1, table)
    stored = {"reward": {"math": {}, "length": {"weight": 2.0}}, "algo": {"kl": {"horizon": 5}}}
    config, pins = upgrade_config("train", stored, 1)
    assert [source["weight"] for source in config["reward"].values()] == [3.0, 2.0]
    assert pins == {"reward.math.weight": 1.0, "algo.kl.horizon": 10000}
    assert upgrade_config("sft", {}, 1)[1] == {}


def test_a_run_its_checkpoint_and_its_history_are_read_alike_and_nothing_is_written(old_run):
    before = {file: file.read_bytes() for file in old_run.path.rglob("*") if file.is_file()}
    config = old_run.experiment()[1]
    assert config == to_dict(build(TrainConfig, config)) and dotted(config)[KIND] == "none"
    assert read_state(old_run.checkpoint(1))["config"] == config == read_run(old_run.path).config
    assert {file: file.read_bytes() for file in old_run.path.rglob("*") if file.is_file()} == before


def test_the_same_command_goes_on_as_the_run_began_also_once_it_has_todays_format(old_run):
    for _ in range(2):
        given = same_command(old_run)
        kept = old_run.pinned_values(given)
        assert kept.items() >= {KIND: "none", "train.activation_checkpointing": False}.items()
        assert old_run.differences("train", with_values(given, kept)) == []
        old_run.begin("train", with_values(given, kept), {}, pins={})
        assert json.loads(old_run.record_file.read_text())["format"] == FORMAT

    other = same_command(old_run, f"{KIND}=mask")
    assert KIND not in old_run.pinned_values(other)
    assert f'{KIND}: "none" in the run, "mask" now' in old_run.differences("train", other)


def test_a_run_from_before_the_keys_on_reading_data_may_set_them_once(old_run):
    config = old_run.experiment()[1]
    given = with_values(config, {"data.ignore_columns": ["image"]})
    assert old_run.differences("train", given) == []
    old_run.begin("train", given, {}, pins={})
    assert old_run.differences("train", config) == ['data.ignore_columns: ["image"] in the run, [] now']


def test_a_study_keeps_the_old_values_for_the_runs_that_have_not_begun(tmp_path):
    study = StudyFolder(shutil.copytree(STORED / "format-1-more/study", tmp_path / "study"))
    for _ in range(2):
        for pins, config in study.pins().values():
            assert (pins[KIND], dotted(config)[KIND]) == ("auto", "none")
        study.write_plan(study.plan())
    assert list(study.pins()) == ["rloo", "grpo"]


@pytest.mark.parametrize(
    ("change", "kind"),
    [("train.lr=0.1", "none"), ("algo=rloo", "none"), ("rollout.lag=1", "auto"), (f"{KIND}=auto", "auto")],
)
def test_a_fork_keeps_an_old_value_only_where_its_release_would_have_given_it(old_run, change, kind, monkeypatch):
    monkeypatch.setattr("rlhf.commands.train.train", lambda config: None)
    assert main(["fork", "run", "fork", change]) == 0
    fork = RunFolder(Path("fork"))
    assert dotted(fork.experiment()[1])[KIND] == kind
    assert (KIND in fork.pins()) == (kind == "none")
