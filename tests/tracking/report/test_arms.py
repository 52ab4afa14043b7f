from rlhf.config.schema.stages import TrainConfig
from rlhf.config.validation import to_dict
from rlhf.runs.logs import read_run
from rlhf.tracking.report.arms import group_into_arms
from tests.tracking.runs import make_run


def arms_of(tmp_path, configs, labels=None):
    runs = [read_run(make_run(tmp_path / str(index), config)) for index, config in enumerate(configs)]
    return {arm.label: [int(run.folder.name) for run in arm.runs] for arm in group_into_arms(runs, labels)}


def config(algo="grpo", lr=0.1, **more):
    return {"algo": {"whiten": algo == "ppo", "name": algo}, "train": {"lr": lr}, **more}


def test_seeds_and_housekeeping_make_no_new_arm(tmp_path):
    configs = [config(seed=0), config(seed=1, run={"dir": "x"}, log={"tokens": True}), config("ppo", seed=0)]
    assert arms_of(tmp_path, configs) == {"grpo": [0, 1], "ppo": [2]}


def test_a_run_from_before_a_key_existed_joins_those_that_leave_it_alone(tmp_path):
    new, old, other = (to_dict(TrainConfig()) for _ in range(3))
    del old["model"]["lora"]["dropout"], old["rollout"]["min_p"]
    del old["train"]["betas"], old["train"]["eps"], old["train"]["device"]
    other["rollout"]["min_p"] = 0.1
    assert arms_of(tmp_path, [new, old, other]) == {"rollout.min_p=0.0": [0, 1], "rollout.min_p=0.1": [2]}


def test_any_added_key_counts_at_its_default(tmp_path):
    new, old = to_dict(TrainConfig()), to_dict(TrainConfig())
    del old["rollout"]["top_p"], old["algo"]["loss"]
    assert arms_of(tmp_path, [new, old]) == {"grpo": [0, 1]}


def test_a_config_with_unknown_keys_is_taken_as_it_stands(tmp_path):
    assert arms_of(tmp_path, [config(later=1), config(later=2)]) == {"later=1": [0], "later=2": [1]}


def test_labels_name_only_the_keys_needed(tmp_path):
    configs = [config(), config(lr=0.2), config("ppo")]
    assert list(arms_of(tmp_path, configs)) == ["grpo, train.lr=0.1", "grpo, train.lr=0.2", "ppo, train.lr=0.1"]


def test_given_labels_decide(tmp_path):
    assert arms_of(tmp_path, [config(), config(), config("ppo")], ["a", "b", "a"]) == {"a": [0, 2], "b": [1]}


def test_keys_of_speed_make_no_new_arm_but_the_length_does(tmp_path):
    plain, faster, longer = (to_dict(TrainConfig()) for _ in range(3))
    faster["rollout"] |= {"processes": 1, "cache_tokens": 64}
    faster["env"]["workers"] = 2
    longer["train"]["steps"] = 9
    assert arms_of(tmp_path, [plain, faster, longer]) == {"train.steps=null": [0, 1], "train.steps=9": [2]}
