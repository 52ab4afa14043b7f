import pytest

from rlhf.config.checks import require_inputs, resolve
from rlhf.config.layers import merge
from rlhf.config.overrides import parse_overrides
from rlhf.config.schema.stages import TrainConfig
from rlhf.config.validation import build
from rlhf.errors import UserError


def checked(arguments):
    layers = [
        parse_overrides(TrainConfig, line.split()) for line in ("model.name=m data.train=d reward=math", arguments)
    ]
    config = resolve(build(TrainConfig, merge(*layers)))
    require_inputs(config)
    return config


@pytest.mark.parametrize(("arguments", "lr"), [("", None), ("train.lr=0", 0)])
def test_a_learning_rate_of_null_waits_for_the_model(arguments, lr):
    assert checked(arguments).train.lr == lr


def test_groups_of_one_are_fine_for_an_estimator_that_needs_none():
    config = checked("algo.estimator.name=reinforce_pp algo.estimator.needs_groups=false rollout.group_size=1")
    assert resolve(config) is config


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("~model.name", "model.name is required"),
        ("~model.name ~reward", "So is reward"),
        ("reward=[]", "reward is required"),
        ("data.train=null", "data.train is required"),
        ("reward=function", "reward.function.path is required"),
        ("reward=model", "reward.model.name is required"),
        ("reward.mine.path=nowhere.py:f", "no file nowhere.py"),
        ("reward.mean.type=math", "reward/mean"),
        ("reward.a/b.type=math", "letters, digits"),
        ("score.clip=[1,-1]", "score.clip"),
        ("rollout.group_size=1", "rollout.group_size must be at least 2"),
        ("rollout.group_size=1 algo.estimator.needs_groups=false rollout.max_refills=1", "rollout.max_refills"),
        ("train.minibatches=33", "rollout.prompts_per_step=32"),
        ("algo.kl.target=6 algo.kl.coef=0", "algo.kl.target"),
        ("train.optimizer=adamw_8bit train.sharding=fsdp2", "train.sharding=ddp"),
        ("algo.estimator.name=rlo", "Did you mean rloo?"),
        ("algo.estimator.name=ppo", "algo=ppo"),
        ("algo.estimator.path=mine.py", "file.py:name"),
        ("algo.estimator.path=<python>", "algo.estimator.path is required"),
        ("rollout.stop=", "empty string"),
    ],
)
def test_keys_that_do_not_fit_together_are_refused(arguments, message):
    with pytest.raises(UserError) as error:
        checked(arguments)
    assert message in str(error.value)


def test_pythons_none_is_null_unless_it_is_quoted():
    assert checked("data.system_prompt=None").data.system_prompt is None
    assert checked("data.system_prompt='None'").data.system_prompt == "None"
