import pytest

from rlhf.config.schema import limits

OWN = ["model.name=m", "data.train=d.csv", "reward=math"]
LABELLED = OWN[:2]


def aliases_of_aliases(first, form, levels=12):
    lines = ["model.chat_template_kwargs:", f"  a0: &a0 {first}"]
    for level in range(1, levels):
        lines.append(f"  a{level}: &a{level} " + form % ", ".join([f"*a{level - 1}"] * 9))
    return "\n".join(lines)


@pytest.mark.parametrize(
    "text",
    [
        aliases_of_aliases("[x, x]", "[%s]"),
        aliases_of_aliases("[]", "[%s]"),
        aliases_of_aliases("{x: 1}", "{<<: [%s]}"),
        aliases_of_aliases("x" * 10_000, "[%s]", levels=4),
    ],
    ids=["lists", "empty lists", "merges", "long text"],
)
def test_an_alias_counts_as_all_that_it_stands_for(rlhf, text):
    message = rlhf("train", *OWN, file=text)
    assert "exp.yaml" in message and "aliases written out" in message


def test_aliases_within_the_limits_are_written_out(rlhf):
    config = rlhf("train", *OWN, file=aliases_of_aliases("x", "[%s]", levels=3))
    assert config["model"]["chat_template_kwargs"]["a2"] == [["x"] * 9] * 9


def test_a_preset_has_the_same_limits(rlhf, tmp_path):
    (tmp_path / "task").mkdir()
    (tmp_path / "task/big.yaml").write_text("# @package _global_\n" + aliases_of_aliases("[x]", "[%s]"))
    assert "big.yaml: with its aliases" in rlhf("train", "--config-dir", ".", "task=big")
    assert rlhf("train", "--config-dir", ".", "task=arithmetic")["task"] == "arithmetic"


@pytest.mark.parametrize("order", [1, -1])
def test_interpolations_that_double_are_refused(rlhf, order):
    lines = [f"  a{level}: ${{.a{level + 1}}}${{.a{level + 1}}}" for level in range(20)]
    text = "\n".join(["model.chat_template_kwargs:", *lines[::order], "  a20: x"])
    assert "more than 100,000 characters" in rlhf("train", *OWN, file=text)


def test_a_huge_file_is_refused_unread(rlhf):
    assert "larger than 5,000,000 bytes" in rlhf("train", *OWN, file="[" * (limits.MAX_FILE_BYTES + 1))


@pytest.mark.parametrize("levels", [120, 300, 5000])
def test_deep_nesting_is_refused(rlhf, levels):
    key, nested = "model.chat_template_kwargs.x", "[" * levels + '"a"' + "]" * levels
    assert "nested" in rlhf("train", *OWN, file=f"{key}:\n  " + "- " * levels + "a")
    assert f"{key} is nested more than 100" in rlhf("train", *OWN, f"{key}={nested}")
    assert "more than 100 parts" in rlhf("train", *OWN, key + ".x" * levels + "=1")


def test_the_deepest_value_can_still_be_saved(rlhf):
    nested = "[" * limits.MAX_NESTING + "]" * limits.MAX_NESTING
    config = rlhf("train", *OWN, f"model.chat_template_kwargs.x={nested}")
    assert str(config["model"]["chat_template_kwargs"]["x"]) == nested


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["train", *OWN, "rollout.group_size=10000000"], "Lower rollout.group_size."),
        (["check", *OWN, "rollout.prompts_per_step=1e9"], "Lower rollout.prompts_per_step."),
        (["train", *OWN, "rollout.prompts_per_step=2000", "rollout.group_size=3000"], "6,000,000 completions"),
        (["compare", *OWN, "compare.arms.big.rollout.group_size=1e7"], "In the arm big: rollout.group_size=10000000"),
        (["train", *OWN, "eval.samples=1e7"], "eval.samples=10000000 is over its limit"),
        (["eval", *OWN, "eval.samples=1e7"], "eval.samples=10000000 is over its limit"),
        (["train", *OWN, "train.epochs=1e7"], "train.epochs=10000000 is over its limit"),
        (["train", *OWN, "rollout.lag=1000000"], "rollout.lag=1000000 is over its limit"),
        (["train", *OWN, "rollout.lag=100", "rollout.prompts_per_step=9999"], "rollout.lag=100 hold 8,079,192"),
        (["sft", *LABELLED, "model.lora.rank=1e7"], "model.lora.rank=10000000 is over its limit"),
        (["compare", *OWN, "compare.seeds=1e9"], "compare.seeds=1000000000 for each of 4 arms"),
        (["train", "-m", *OWN, "seed=range(1000000000000)"], "sweep over seed would start more than 10,000"),
        (["train", "-m", *OWN, "seed=range(999)", "train.steps=range(1,999)"], "sweep over seed, train.steps"),
    ],
)
def test_an_absurd_size_is_refused_by_its_key(rlhf, arguments, message):
    assert message in rlhf(*arguments)


@pytest.mark.parametrize(
    "arguments",
    [
        ["train", *OWN, "rollout.prompts_per_step=16384", "rollout.group_size=64"],
        ["train", *OWN, "rollout.group_size=100000", "train.check_memory=false"],
        ["train", *OWN, "train.steps=1e12", "rollout.max_refills=1e9", "eval.max_prompts=1e9", "eval.samples=10000"],
        ["eval", *OWN, "eval.samples=1e7", "eval.temperature=0"],
        ["sft", *LABELLED, "train.epochs=1e9", "train.batch_size=1e9"],
    ],
)
def test_large_sizes_that_can_run_are_taken(rlhf, arguments):
    assert rlhf(*arguments)["model"]["name"] == "m"


def test_the_manual_states_every_limit(request):
    page = (request.config.rootpath / "docs/guides/configuration.md").read_text(encoding="utf-8")
    table = page.partition("## Limits")[2]
    numbers = {name: value for name, value in vars(limits).items() if name.startswith("MAX_")}
    assert numbers and [name for name, value in numbers.items() if f" {value:,}" not in table] == []
