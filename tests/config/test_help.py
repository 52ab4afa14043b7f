"""`--help` and docs/reference/keys.md come from the text beneath each field."""

import pytest

from rlhf.cli.commands import COMMANDS
from rlhf.config.help import common_reward_entries, entries, keys_help, reward_entries
from rlhf.config.schema.data import SourceConfig
from rlhf.config.schema.keys import all_keys
from rlhf.config.schema.rewards import SOURCE_TYPES
from rlhf.config.schema.stages import SftConfig, TrainConfig
from scripts import key_reference

CONFIG_CLASSES = {name: command.config_class for name, command in COMMANDS.items() if command.config_class}


def every_entry():
    yield from entries(SourceConfig, "data.train[i].") + common_reward_entries()
    for source_type in SOURCE_TYPES:
        yield from reward_entries(source_type)
    for cls in CONFIG_CLASSES.values():
        yield from entries(cls)


def test_every_key_has_a_meaning():
    assert [entry.key for entry in every_entry() if not entry.meaning] == [], "Add a docstring beneath the field."


def test_the_page_is_up_to_date():
    is_current = key_reference.PAGE.read_text(encoding="utf-8") == key_reference.page()
    assert is_current, "Run `python -m scripts.key_reference`."


def test_the_page_has_a_row_for_every_key():
    page = key_reference.page()
    assert [entry.key for entry in every_entry() if f"| `{entry.key}` |" not in page] == []


@pytest.mark.parametrize("command", CONFIG_CLASSES)
def test_help_lists_every_key(command):
    cls = CONFIG_CLASSES[command]
    text = keys_help(cls)
    assert [key for key in all_keys(cls) if f"\n  {key}=" not in text] == []


def test_help_gives_the_default_the_first_sentence_and_the_choices():
    text = " ".join(keys_help(TrainConfig).split())
    assert "rollout.group_size=8 Completions for each prompt. rollout." in text
    assert "after the warm-up. (constant | linear | cosine)" in text
    assert "reward.exact.ignore_case=false Ignore letter case." in text


def test_a_key_has_the_meaning_that_its_command_gives_it():
    train, sft = ({entry.key: entry.meaning for entry in entries(cls)} for cls in (TrainConfig, SftConfig))
    assert "each step's completions" in train["train.epochs"]
    assert "over the data" in sft["train.epochs"]
    assert train["train.eps"] == sft["train.eps"]
