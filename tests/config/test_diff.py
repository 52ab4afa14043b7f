import pytest

from rlhf.config.diff import Changes, differences
from rlhf.config.layers import merge
from rlhf.config.overrides import parse_overrides
from rlhf.config.schema.stages import TrainConfig
from rlhf.config.validation import build, to_dict
from rlhf.errors import UserError


def values(arguments=""):
    layers = [parse_overrides(TrainConfig, line.split()) for line in ("reward=[math,judge,function]", arguments)]
    return to_dict(build(TrainConfig, merge(*layers)))


def changes(stored, given, free=()):
    return differences(stored, given, free, kind="train")


def test_length_hardware_and_logging_do_not_change_the_experiment():
    free = (
        "train.steps=9 train.max_time=1h train.micro_batch_tokens=64 train.sharding=fsdp2 model.fast_path=false "
        "eval.every=1 checkpoint.keep=9 log.wandb.mode=offline run.dir=x reward.math.timeout=1 "
        "reward.judge.concurrency=1 reward.judge.retries=0 reward.judge.outage_timeout=1h"
    )
    assert changes(values(), values(free)) == []


@pytest.mark.parametrize(
    ("change", "line"),
    [
        ("seed=1", "seed: 0 in the run, 1 now"),
        ("data.train=é.csv", 'data.train: null in the run, "é.csv" now'),
        ("reward.math.weight=2", "reward.math.weight: 1.0 in the run, 2.0 now"),
        ("reward.function.kwargs.timeout=2", "reward.function.kwargs.timeout: null in the run, 2 now"),
        ("~reward.judge", 'reward: ["math", "judge", "function"] in the run, ["math", "function"] now'),
    ],
)
def test_a_change_is_reported_with_both_values(change, line):
    assert changes(values(), values(change)) == [line]


def test_further_keys_can_be_left_free():
    stored, given = values(), values("data.ignore_columns=[image]")
    assert changes(stored, given) == ['data.ignore_columns: [] in the run, ["image"] now']
    assert changes(stored, given, free=["data.ignore_columns"]) == []


def test_a_key_that_the_run_predates_counts_only_away_from_its_default():
    stored = values()
    del stored["algo"]["loss"]["dual_clip"], stored["score"], stored["reward"]["math"]["require_stop"]
    assert changes(stored, values()) == []
    assert changes(stored, values("algo.loss.dual_clip=3")) == ["algo.loss.dual_clip: null in the run, 3.0 now"]


@pytest.mark.parametrize(
    ("change", "samples", "evaluation"),
    [
        ("train.lr=1", False, False),
        ("rollout.processes=1", False, False),
        ("rollout.group_size=2", True, False),
        ("rollout.temperature=0.5", True, True),
        ("eval.samples=2", False, True),
        ("~reward.judge", True, True),
    ],
)
def test_a_fork_knows_what_a_change_makes_stale(change, samples, evaluation):
    fork = Changes(values(), values(change))
    assert (fork.touch_samples, fork.touch_evaluation) == (samples, evaluation)
    fork.require_possible("run")


def test_a_fork_keeps_what_its_checkpoint_depends_on():
    with pytest.raises(UserError, match=r"cannot change model\.lora\.rank, train\.optimizer\."):
        Changes(values(), values("model.lora.rank=2 train.optimizer=adamw_8bit")).require_possible("run")
