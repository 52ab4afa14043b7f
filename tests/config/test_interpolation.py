from pathlib import Path

import pytest
import yaml

from rlhf.config import secrets
from rlhf.config.schema.keys import dotted
from rlhf.runs.records import to_yaml

OWN = ["model.name=m", "data.train=d.csv", "reward=math"]


@pytest.fixture(params=["file", pytest.param("preset", marks=pytest.mark.slow)])
def given(request, rlhf, monkeypatch):
    """The config by dotted key, or the error, when a text is a `--config` file or a task."""
    monkeypatch.setattr(secrets, "_interpolated", set())
    monkeypatch.setattr(secrets, "_known", set())
    Path("task").mkdir()

    def run(text, *arguments, command="train"):
        Path("task/own.yaml").write_text(f"# @package _global_\n{text}")
        source = ["--config", "task/own.yaml"] if request.param == "file" else ["--config-dir", ".", "task=own"]
        result = rlhf(command, *source, *OWN, *arguments)
        return dotted(result) if isinstance(result, dict) else result

    return run


@pytest.mark.parametrize("given", ["file", "preset"], indirect=True)
def test_a_reference_follows_every_override_and_any_default(given):
    text = "critic.lr: ${train.lr}\nrun.dir: runs/${algo.name}-${seed}\nlog.wandb.name: ${seed}"
    config = given(f"{text}\ntrain.lr: 1e-3", "algo=ppo", "train.lr=5e-5", "seed=7")
    assert [config[key] for key in ("critic.lr", "run.dir", "log.wandb.name")] == [5e-5, "runs/ppo-7", "7"]
    assert [given(text, f"model.lora.rank={rank}")["critic.lr"] for rank in (0, 4)] == [1e-6, 1e-5]


def test_each_arm_of_a_study_resolves_by_itself(given):
    study = given("critic.lr: ${train.lr}", "compare.algos=[ppo]", "compare.arms.b.train.lr=0.5", command="compare")
    assert (study["arms.ppo.critic.lr"], study["arms.b.critic.lr"]) == (1e-6, 0.5)


def test_a_command_may_refer_to_keys_that_only_training_has(given):
    text = "rollout: {group_size: 6, top_k: '${.group_size}'}\ntrain.steps: ???"
    assert given(text, "generate.output=a.jsonl", command="generate")["rollout.top_k"] == 6


def test_the_environment_is_read_by_the_keys_type_and_a_secret_is_not_stored(given, monkeypatch):
    for name, value in {"SCRATCH": "/scratch/${me}", "N": "12", "ON": "false", "LOGIN": "opensesame"}.items():
        monkeypatch.setenv(name, value)
    config = given("""
        run.dir: ${oc.env:SCRATCH}/a
        train.steps: ${oc.env:N}
        data: {shuffle: '${oc.env:ON}', eval: ['${run.dir}/b.csv', '${oc.env:UNSET,c.csv}']}
        model.chat_template_kwargs.login: ${oc.env:LOGIN}
    """)
    assert [config[key] for key in ("run.dir", "train.steps", "data.shuffle")] == ["/scratch/${me}/a", 12, False]
    assert config["data.eval"] == ["/scratch/${me}/a/b.csv", "c.csv"]
    assert config["model.chat_template_kwargs.login"] == "<hidden-secret:LOGIN>"


@pytest.mark.parametrize("text", ["Pay ${x}, ${", r"$\\{a\\}$ and ${data.name}", "${HOME}", "${data}"])
def test_free_text_stays_text(given, text):
    keys = ["data.system_prompt", "model.chat_template_kwargs.note"]
    config = given(yaml.safe_dump(dict.fromkeys(keys, text)))
    assert [config[key] for key in keys] == [text, text]


def test_a_prompt_in_a_config_file_is_never_resolved(rlhf):
    prompt = r"${oc.env:HOME} ${train.lr} \${x}"
    config = rlhf("train", *OWN, file=f"data: {{system_prompt: '{prompt}', prompt_template: '???'}}")
    assert (config["data"]["system_prompt"], config["data"]["prompt_template"]) == (prompt, "???")


def test_a_reference_may_lead_through_others(given, monkeypatch):
    monkeypatch.setenv("N", "12")
    text = "seed: ${train.steps}\ntrain.steps: ${oc.env:N}\nscore.clip: ${train.betas}\nalgo.kl.coef: ${score.clip.0}"
    config = given(text)
    assert [config[key] for key in ("seed", "score.clip", "algo.kl.coef")] == [12, [0.9, 0.999], 0.9]


def test_a_mandatory_value_must_be_given(given):
    assert "run.dir is ???" in given("run.dir: ???")
    assert given("run.dir: ???\nlog.wandb.name: ${run.dir}", "run.dir=a")["log.wandb.name"] == "a"


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("run.dir: ${oc.env:UNSET}/a", "Environment variable 'UNSET' not found"),
        ("run.dir: ${trian.lr}", "run.dir: cannot resolve ${trian.lr}"),
        ("seed: ${train.steps}\ntrain.steps: ${seed}", "seed: cannot resolve ${train.steps}: Recursive"),
        ("seed: ${seed}", "seed"),
        ("model.chat_template_kwargs.a: ${model.chat_template_kwargs}", "chat_template_kwargs.a: cannot resolve"),
        ("run.dir: a${b", "${b"),
    ],
)
def test_what_cannot_be_resolved_is_named(given, text, message):
    assert message in given(text)


def test_the_algo_can_come_from_the_environment_and_a_number_on_the_command_line_from_a_key(rlhf, monkeypatch):
    monkeypatch.setenv("ALGO", "ppo")
    config = rlhf("train", *OWN, "critic.lr=${train.lr}", "train.lr=0.3", file="algo: ${oc.env:ALGO}")
    assert (config["algo"]["estimator"]["name"], config["critic"]["lr"]) == ("ppo", 0.3)


def test_a_saved_config_keeps_text_that_was_typed(rlhf):
    config = rlhf("train", *OWN, "run.dir=${seed}", "log.wandb.name=???", "log.wandb.group='None'")
    assert config["run"]["dir"] == "${seed}" and rlhf("train", file=to_yaml(config)) == config
