import shutil
from fnmatch import filter as matching

import pytest
import yaml

import rlhf as api
from rlhf.config.checks import RULES
from rlhf.config.schema.keys import all_keys
from rlhf.config.schema.stages import DpoConfig, TrainConfig
from tests.support.launch import ROOT

OWN = ["model.name=m", "data.train=d.csv", "reward=math"]


@pytest.mark.parametrize(
    ("setting", "remedy"),
    [
        ("teacher.name=t", "algo=distill"),
        ("critic.lr=1e-4", "algo=ppo"),
        ("algo.estimator.lam=1", "algo=ppo"),
        ("algo.loss.clip_high=0.2 algo=cispo", "algo=grpo"),
        ("algo.loss.clip_high=5 algo=cispo", "algo.loss.path=own:loss"),
        ("algo.loss.dppo_delta=0.1", "algo=dppo"),
        ("algo.estimator.eps=0.1 algo=dr_grpo", "algo=maxrl"),
        ("algo.estimator.kwargs.a=1", "algo.estimator.path=own:estimate"),
        ("algo.kl.horizon=5", "algo.kl.target=1"),
        ("algo.correction.high=3 algo=dppo", "algo.correction.kind=mask"),
        ("model.lora.alpha=16", "model.lora.rank=8"),
        ("score.overlong_penalty=2", "algo=dapo"),
        ("env.max_turns=3", "env.tools=own:tool"),
        ("rollout.vllm.url=http://127.0.0.1:1", "rollout.engine=vllm"),
    ],
)
def test_a_key_is_refused_until_something_reads_it(rlhf, setting, remedy):
    assert f"{setting.partition('=')[0]} has no effect" in rlhf("train", *OWN, *setting.split())
    assert isinstance(rlhf("train", *OWN, *setting.split(), remedy), dict)


def test_every_rule_names_keys():
    keys = all_keys(TrainConfig) + all_keys(DpoConfig)
    assert [pattern for rule in RULES for pattern in rule.keys.split() if not matching(keys, pattern)] == []


def test_so_it_is_in_a_file_from_python_and_in_other_commands(rlhf):
    assert "clip_high has no effect" in rlhf("train", *OWN, "algo=cispo", file="algo.loss.clip_high: 5")
    assert "no use for train.lr" in rlhf("chat", "m", "train.lr=1")
    assert "model.lora.alpha has no effect" in rlhf("sft", *OWN[:2], "model.lora.alpha=4")
    with pytest.raises(api.UserError, match=r"teacher\.name has no effect"):
        api.train([*OWN, "teacher.name=t"])


@pytest.mark.parametrize(
    ("text", "argument"),
    [
        ("{algo: ppo, critic.lr: 1e-4}", "algo=grpo"),
        ("model.lora: {rank: 8, alpha: 16}", "model.lora.rank=0"),
        ("{critic.lr: 1e-5, teacher.name: null, algo.loss.needs_entropy: false}", "seed=1"),
        ("teacher.name: t", "~teacher.name"),
    ],
)
def test_a_file_may_spell_out_defaults_and_be_overridden(rlhf, text, argument):
    assert isinstance(rlhf("train", *OWN, argument, file=text), dict)


def test_a_saved_config_is_taken_until_it_is_edited_so(rlhf):
    config = rlhf("train", "task=sentiment")
    assert rlhf("train", file=yaml.safe_dump(config)) == config
    config["teacher"]["name"] = "t"
    assert "teacher.name has no effect" in rlhf("train", file=yaml.safe_dump(config))


def test_one_run_of_a_sweep_or_a_study_is_enough(rlhf):
    assert isinstance(rlhf("train", "-m", *OWN, "algo=grpo,distill", "teacher.name=t"), dict)
    assert "under algo=grpo,rloo" in rlhf("train", "-m", *OWN, "algo=grpo,rloo", "teacher.name=t")
    assert isinstance(rlhf("compare", *OWN, "critic.lr=0.1"), dict)
    assert "critic.lr has no effect" in rlhf("compare", *OWN, "compare.arms.grpo.critic.lr=0.1")


def test_a_stored_run_keeps_such_keys(rlhf, tmp_path):
    run = shutil.copytree(ROOT / "tests/stored/format-1-last/study/dppo-seed0", tmp_path / "sweep/run")
    text = (run / "config.yaml").read_text().replace("reward.py:", "reward:")
    assert isinstance(rlhf("train", "algo=grpo", file=text), dict)
    (run / "config.yaml").write_text(text.replace("clip_high: 0.2", "clip_high: 0.3"))
    assert rlhf("train", "--config", "sweep/run/config.yaml")["algo"]["loss"]["clip_high"] == 0.3
    for folder in ("sweep", "sweep/run"):
        assert isinstance(rlhf("train", *OWN, "teacher.name=t", f"run.dir={folder}"), dict)
