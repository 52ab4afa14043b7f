import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from rlhf.config.layers import merge
from rlhf.config.overrides import expand_sweeps, parse_overrides
from rlhf.config.schema.keys import dotted
from rlhf.config.schema.stages import TrainConfig
from rlhf.config.validation import build, to_dict
from rlhf.errors import UserError


def read(*arguments):
    return dotted(to_dict(build(TrainConfig, merge(parse_overrides(TrainConfig, arguments)))))


AS_TYPED = [
    "my données/a=b (1).csv",
    "~/x",
    "it's, here",
    "${x}",
    "007",
    "1e5",
    "true",
    "",
    " padded ",
    "[INST] {question} [/INST]",
    "{question:>10}",
    "'a' or 'b'",
    r"\boxed{} and \, \n",
    "two\nlines",
]


@pytest.mark.parametrize("text", AS_TYPED)
@pytest.mark.parametrize("key", ["data.prompt_template", "model.name", "reward.format.pattern"])
def test_text_arrives_as_typed(key, text):
    assert read(f"{key}={text}")[key] == text


@settings(max_examples=100, derandomize=True, deadline=None, database=None)
@given(st.text("ab7 =,:[]{}()'\"\\$~é.\n", max_size=12))
def test_any_text_arrives_as_typed_and_no_value_ends_in_a_traceback(text):
    if text[:1] not in "'\"":
        assert read(f"data.system_prompt={text}")["data.system_prompt"] == text
    for key in ("data.train", "rollout.stop", "algo.estimator.kwargs", "algo.estimator.kwargs.x", "reward", "model"):
        for argument in (f"{key}={text}", f"{key}=[{text}]", f"{key}={{{text}}}", f"{key}.{text}"):
            try:
                read(argument)
            except UserError as error:
                assert str(error)


@pytest.mark.parametrize(
    ("argument", "key", "expected"),
    [
        ("data.train=my données/a=b, (1).csv", "data.train", "my données/a=b, (1).csv"),
        ("data.train=[2024] prompts.csv", "data.train", "[2024] prompts.csv"),
        ("data.train='[a]'", "data.train", "[a]"),
        ("data.train=[é 1.csv, 'b,c.csv',007]", "data.train", ["é 1.csv", "b,c.csv", "007"]),
        (r"data.system_prompt='it\'s'", "data.system_prompt", "it's"),
        ("data.system_prompt=null", "data.system_prompt", None),
        ('data.system_prompt="null"', "data.system_prompt", "null"),
        ("rollout.stop=</answer>", "rollout.stop", ["</answer>"]),
        ("rollout.stop=[Q:,###,1]", "rollout.stop", ["Q:", "###", "1"]),
        (r'rollout.stop=["\n\n"]', "rollout.stop", ["\n\n"]),
        ("rollout.stop=[]", "rollout.stop", []),
        ("score.clip=[-1,1.5]", "score.clip", [-1.0, 1.5]),
        ("+train.lr=3e-6", "train.lr", 3e-6),
        ("++data.chat=False", "data.chat", False),
        ("algo=ppo", "algo.name", "ppo"),
        ("reward.model.label=1", "reward.model.label", 1),
        ("model.lora={rank:8,targets:[q,v]}", "model.lora.targets", ["q", "v"]),
        ("model.chat_template_kwargs.think=false", "model.chat_template_kwargs.think", False),
        ("algo.estimator.kwargs={a: 1e-3, b: 007}", "algo.estimator.kwargs.a", 1e-3),
        ("algo.estimator.kwargs={a: 1e-3, b: 007}", "algo.estimator.kwargs.b", "007"),
        ('algo.estimator.kwargs={"a": [1, null]}', "algo.estimator.kwargs.a", [1, None]),
    ],
)
def test_a_value_is_read_by_its_keys_type(argument, key, expected):
    assert read(argument)[key] == expected


@pytest.mark.parametrize(
    ("argument", "message"),
    [
        ("train.stpes=3", "Did you mean train.steps?"),
        ("rolout.group_size=3", "Did you mean rollout.group_size?"),
        ("train.group_size=3", "Did you mean rollout.group_size?"),
        ("kl.coef=0", "Did you mean algo.kl.coef?"),
        ("lr=1", "train.lr"),
        ("trian.learning=1", "Did you mean train?"),
        ("hydra.run.dir=x", "Did you mean run.dir?"),
        ("reward.math.wieght=2", "Did you mean reward.math.weight?"),
        ("data.train.path=x", "data.train=VALUE"),
        ("train..steps=1", "no key train..steps"),
        ("prompts.csv", "Expected key=value"),
        ("seed=1,2", "--multirun"),
        ("algo=ppo,grpo", "--multirun"),
        ("reward=math,format", "reward=[math,format]"),
        ("model.lora.targets=q,v", "model.lora.targets=[q,v]"),
        ("~reward.math", "no such source"),
    ],
)
def test_a_mistake_names_the_way_out(argument, message):
    with pytest.raises(UserError) as error:
        read(argument)
    assert message in str(error.value)


@pytest.mark.parametrize(
    ("argument", "values"),
    [
        ("seed=range(1,4)", ["1", "2", "3"]),
        ("algo=choice(ppo,rloo)", ["ppo", "rloo"]),
        ("algo=glob(*po)", ["ppo", "grpo"]),
        ("reward=[math],[math,format]", ["[math]", "[math,format]"]),
        (r"data.train=l'été (1,2).csv,'a,b',c\,d", ["l'été (1,2).csv", "'a,b'", "c,d"]),
    ],
)
def test_sweeps(argument, values):
    key = argument.partition("=")[0]
    points = expand_sweeps([argument, "~train.lr"], {"algo": ["ppo", "rloo", "grpo"]})
    assert points == [[f"{key}={value}", "~train.lr"] for value in values]


@pytest.mark.parametrize("argument", ["seed=range(3,1)", "seed=range(a)", "seed=range(1,5,0)", "seed=glob(*)"])
def test_a_broken_sweep_is_refused(argument):
    with pytest.raises(UserError, match="sweep"):
        expand_sweeps([argument], {})
