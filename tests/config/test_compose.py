import hydra
import pytest
import yaml

from rlhf.config.checks import require_inputs, resolve
from rlhf.config.files import read_file
from rlhf.config.load import Request, compose
from rlhf.config.overrides import parse_overrides
from rlhf.config.presets import options
from rlhf.config.schema.stages import TrainConfig
from rlhf.config.validation import to_dict
from rlhf.errors import UserError

OPTIONS = {
    "task/poems": """
        model: {name: poet}
        data: {train: poems.txt}
        reward: {liked: {type: model, name: critic-of-poems, weight: 2}, length: {}}
        train: {lr: 1e-4, steps: 7}
        algo: {kl: {coef: 0.5}}
    """,
    "task/sums": "{model: {name: adder}, data: {train: sums.csv}, reward: math, train: {steps: 9}}",
    "tuning/poems_ppo": "train: {lr: 2e-4}",
    "algo/gentle": "{defaults: [rloo, _self_], algo: {kl: {coef: 0.3}}}",
}


@pytest.fixture
def load(tmp_path):
    folder = tmp_path / "mes réglages, (v='1')"
    for name, text in OPTIONS.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / f"{name}.yaml").write_text(f"# @package _global_\n{text}")

    def load(*arguments, file=None):
        if file is not None:
            (tmp_path / "exp.yaml").write_bytes(file if isinstance(file, bytes) else file.encode())
        files = () if file is None else (read_file(TrainConfig, tmp_path / "exp.yaml"),)
        return compose(TrainConfig, Request(files, (parse_overrides(TrainConfig, arguments),), folder))

    load.folder = folder
    return load


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


def saved(config):
    return yaml.safe_dump(to_dict(resolve(config)))


def test_each_layer_wins_over_those_before_it(load):
    assert load("algo=gentle", "task=null").algo.kl.coef == 0.3
    assert load("algo=gentle", "task=poems").algo.kl.coef == 0.5
    assert load("task=poems").train.lr == 1e-4
    assert load("task=poems", "algo=ppo").train.lr == 2e-4
    assert load("task=poems", "algo=ppo", file="train: {lr: 3e-4}").train.lr == 3e-4
    config = load("task=poems", "algo=ppo", "train.lr=4e-4", file="train: {lr: 3e-4}")
    assert (config.train.lr, config.train.steps, config.task) == (4e-4, 7, "poems")


def test_an_option_of_ones_own_builds_on_a_built_in_one(load):
    algo = load("algo=gentle", "task=sums").algo
    assert (algo.name, algo.estimator.name, algo.kl.placement) == ("gentle", "rloo", "token")


def test_the_demo_applies_only_without_a_task_and_data(load):
    assert load("seed=1").task == "sentiment"
    assert load("data.train=mine.csv") == load("~task", file="data: {train: mine.csv}")
    expected = TrainConfig()
    expected.data.train = "mine.csv"
    assert load("data.train=mine.csv") == expected


@pytest.mark.parametrize("task", options("task"))
@pytest.mark.parametrize("algo", [slow("ppo"), slow("rloo"), "grpo", slow("reinforce_pp")])
def test_every_built_in_task_is_complete(task, algo):
    config = resolve(compose(TrainConfig, Request(overrides=({("task",): task, ("algo", "name"): algo},))))
    require_inputs(config)
    assert (config.task, config.algo.estimator.name) == (task, algo)


@pytest.mark.parametrize("text", ["algo: ppo", "algo: {name: ppo}", "algo.name: ppo", "algo: ppo\nmodel:"])
def test_a_file_picks_the_algo_in_any_form(load, text):
    assert load("task=sums", file=text).algo.estimator.needs_critic


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_files_values_arrive_as_written(load, encoding):
    text = """
        task: sums
        log: {wandb: {name: 007, group: 2026-01-02, project: no}}
        data: {system_prompt: "é ${x}", shuffle: no}
        train: {lr: 1e-5, max_time: 1:30:00, steps: 10_000}
        reward:
          length: &light {weight: 0.1}
          exact: {<<: *light, ignore_case: yes}
          format:
        algo.estimator.kwargs: {small: 1e-3, quoted: "1"}
    """
    config = load(file=text.encode(encoding))
    assert (config.log.wandb.name, config.log.wandb.group, config.log.wandb.project) == ("007", "2026-01-02", "no")
    assert (config.data.system_prompt, config.data.shuffle) == ("é ${x}", False)
    assert (config.train.lr, config.train.max_time, config.train.steps) == (1e-5, 5400, 10000)
    assert [source.weight for source in config.reward.values()] == [1, 0.1, 0.1, 1]
    assert config.algo.estimator.kwargs == {"small": 1e-3, "quoted": "1"}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("train: {steps: 1}\ntrain: {lr: 1}", "line 2 sets train a second time"),
        ("train: [", "not valid YAML"),
        (b"seed: \xe9\xe9", "not valid YAML"),
        ("- seed=1", "must be a map"),
        ("train: {step: 1}", "Did you mean train.steps?"),
        ("data: {prompt_template: {{q}}}", "in quotes"),
        ("model: &m {chat_template_kwargs: *m}", "refers to itself"),
    ],
)
def test_a_broken_file_is_named(load, text, message):
    with pytest.raises(UserError, match=r"exp\.yaml") as error:
        load(file=text)
    assert message in str(error.value)


@pytest.mark.parametrize(
    ("arguments", "weights"),
    [
        (["reward=math"], {"math": 1}),
        (["reward=[liked,format]", "reward.format.weight=0.2"], {"liked": 2, "format": 0.2}),
        (["reward.units.path=r.py:units", "reward=math"], {"math": 1, "units": 1}),
        (["reward.math.weight=3"], {"liked": 2, "length": 1, "math": 3}),
        (["~reward.liked"], {"length": 1}),
    ],
)
def test_sources_are_selected_added_and_removed(load, arguments, weights):
    assert {name: source.weight for name, source in load("task=poems", *arguments).reward.items()} == weights


@pytest.mark.parametrize(
    ("first", "change"),
    [
        (["task=poems", "reward=math"], []),
        slow(["task=poems", "algo=ppo"], ["algo=grpo"]),
        (["task=poems", "seed=3", "algo.loss.clip_high=0.3", "reward.math.weight=3"], ["algo=ppo"]),
        slow(["task=poems", "algo=dapo", "~reward.length"], ["algo=rloo"]),
        (["task=poems", "seed=3"], ["task=sums"]),
        slow(["task=sums", "algo=dppo"], ["algo=gspo"]),
        slow(["task=sums", "algo=gspo"], ["algo=grpo"]),
        slow(["data.train=x.csv", "model.name=m", "reward=math", "algo=ppo"], ["algo=dr_grpo"]),
    ],
)
def test_a_runs_config_with_a_change_equals_its_command_with_that_change(load, first, change):
    assert saved(load(*change, file=saved(load(*first)))) == saved(load(*first, *change))


def test_a_hand_written_value_stays_under_another_algo_even_if_it_is_the_default(load):
    config = load("algo=dapo", file="{task: sums, algo: {name: grpo, kl: {coef: 0.01}}}")
    assert (config.algo.name, config.algo.kl.coef, config.algo.loss.clip_high) == ("dapo", 0.01, 0.28)


def test_a_file_that_chose_no_algo_keeps_all_its_values(load):
    assert load("algo=ppo", file="{task: sums, algo: {kl: {placement: loss}}}").algo.kl.placement == "loss"


@pytest.mark.parametrize(
    ("name", "text", "argument", "message"),
    [
        ("task/other", "", "algo=grop", "Did you mean algo=grpo?"),
        ("task/other", "", "task=poem", "Did you mean task=poems?"),
        ("algo/ppo", "", "algo=ppo", "built-in option's name"),
        ("task/bare", "name: m", "task=bare", "@package _global_"),
        ("task/torn", "model: [", "task=torn", "torn.yaml is not valid YAML"),
        ("algo/blank", "", "algo=blank", "blank.yaml: the file is empty"),
        ("task/typo", "train: {step: 1}", "task=typo", "typo.yaml: There is no key train.step"),
        ("task/lost", "# @package _global_\nseed: ${nowhere}", "task=lost", "nowhere"),
    ],
)
def test_a_wrong_option_is_refused(load, name, text, argument, message):
    (load.folder / f"{name}.yaml").write_text(text, encoding="utf-8")
    with pytest.raises(UserError) as error:
        load(argument)
    assert message in str(error.value)


@pytest.mark.parametrize("text", [slow("defaults: [override /algo: rloo]"), "algo: rloo", slow("algo.name: rloo")])
def test_a_task_picks_the_algo_unless_the_user_does(load, text):
    (load.folder / "task/own.yaml").write_text(f"# @package _global_\n{text}\nseed: 3")
    (load.folder / "tuning/own_rloo.yaml").write_text("# @package _global_\ntrain.steps: 5")
    config = load("task=own")
    assert (config.algo, config.seed, config.train.steps) == (load("task=sums", "algo=rloo").algo, 3, 5)
    assert load("task=own", "~algo.name", file="algo: ppo") == config
    for other in ("ppo", "grpo"):
        assert load("task=own", f"algo={other}").algo == load("task=sums", f"algo={other}").algo


@pytest.mark.parametrize("entry", ["/algo/rloo", "/algo: rloo"])
def test_a_task_that_includes_an_algo_is_not_mixed_with_another(load, entry):
    (load.folder / "task/own.yaml").write_text(f"# @package _global_\ndefaults: [{entry}]")
    with pytest.raises(UserError, match=r"override /algo|more than once"):
        load("task=own", "algo=ppo")


@pytest.mark.parametrize("header", ["# @package _global_\r\n", slow("# Mine.\r\n#@package _global_\r\n---\r\n"), ""])
@pytest.mark.parametrize("encoding", [slow("utf-8-sig"), "utf-16"])
def test_a_preset_is_read_as_a_config_file_is(load, header, encoding):
    text = "defaults: [poems, _self_]\r\nlog.wandb: {name: 007, project: no}\r\ntrain.lr: 3e-4\r\nreward: math"
    (load.folder / "task/own.yaml").write_bytes((header + text).encode(encoding))
    config = load("task=own")
    assert (config.log.wandb.name, config.log.wandb.project, list(config.reward)) == ("007", "no", ["math"])
    assert (config.train.lr, config.train.steps, load("task=own", "algo=ppo").task) == (3e-4, 7, "own")


def test_an_algo_may_hold_its_own_groups_keys_as_hydra_has_it(load):
    (load.folder / "algo/own.yaml").write_text("defaults: [rloo, _self_]\nkl: {coef: 0.7}")
    algo = load("task=sums", "algo=own").algo
    assert (algo.name, algo.estimator.name, algo.kl.coef) == ("own", "rloo", 0.7)


def test_the_callers_own_hydra_is_left_as_it_was(load, tmp_path):
    (tmp_path / "theirs.yaml").write_text("answer: 42")
    with hydra.initialize_config_dir(str(tmp_path), version_base="1.3"):
        assert load("task=sums").model.name == "adder"
        assert hydra.compose("theirs").answer == 42
