"""Writes docs/reference/keys.md from the docstrings beneath the fields in rlhf/config/schema/.

python -m scripts.key_reference
"""

from pathlib import Path

from rlhf.config.help import (
    GENERAL,
    Entry,
    by_group,
    common_reward_entries,
    data_source_entries,
    entries,
    mcp_server_entries,
    reward_entries,
)
from rlhf.config.schema.fields import Seconds
from rlhf.config.schema.inference import ChatConfig, EvalConfig, GenerateConfig
from rlhf.config.schema.keys import alternatives, choices_of
from rlhf.config.schema.rewards import SOURCE_TYPES
from rlhf.config.schema.stages import DpoConfig, RmConfig, SftConfig, TrainConfig
from rlhf.config.study import CompareConfig, GradientsConfig
from rlhf.config.validation import describe

PAGE = Path(__file__).parents[1] / "docs" / "reference" / "keys.md"
OTHER_COMMANDS: dict[str, type] = {
    "sft": SftConfig,
    "rm": RmConfig,
    "dpo": DpoConfig,
    "eval": EvalConfig,
    "generate": GenerateConfig,
    "chat": ChatConfig,
    "compare": CompareConfig,
    "gradients": GradientsConfig,
}

INTRODUCTION = """\
# Keys

```sh
rlhf train --help                      # the same keys, with a line on each
rlhf train task=arithmetic --cfg job   # the values that a run would get
```

This page lists every key of every command. [Configuration](../guides/configuration.md) says how to set them. The
defaults are those of `algo=grpo` without a task, and nothing is counted per device. A time is a number of seconds, or
is written as `90s`, `30m`, `12h`, `2d` or `HH:MM:SS`.

The first sections are the keys of `rlhf train` and `rlhf check`. Then comes what differs in
{other_commands}.

`python -m scripts.key_reference` writes this page from the text beneath each field in `rlhf/config/schema/`. Edit that
text, not the page."""

DATA_SOURCES = """\
An item of a list in `data.train` or `data.eval` is a path, or a map of these keys, as in
`data.train=[{path: a.csv, weight: 3}, b.csv]`."""

REWARD_NAMES = """\
Below, each source is named after its type. With a name of your own, write `reward.short.type=length
reward.short.target=50`, or `reward.mine.path=file.py:function`."""


def page() -> str:
    links = ", ".join(f"[`rlhf {name}`](#rlhf-{name})" for name in OTHER_COMMANDS)
    blocks = [INTRODUCTION.format(other_commands=links)]
    for name, group in by_group(TrainConfig).items():
        blocks.append(f"## {name}")
        if name == "reward":
            blocks += _reward_blocks(group)
        elif name == "env":
            blocks.append(_table(group + mcp_server_entries()))
        else:
            blocks.append(_table(group))
        if name == "data":
            blocks += [DATA_SOURCES, _table(data_source_entries())]
    for name, cls in OTHER_COMMANDS.items():
        blocks += _command_blocks(name, cls)
    return "\n\n".join(blocks) + "\n"


def _reward_blocks(group: list[Entry]) -> list[str]:
    blocks = [_table(group + common_reward_entries()), REWARD_NAMES]
    for source_type, cls in SOURCE_TYPES.items():
        summary = " ".join(str(cls.__doc__).split())
        blocks += [f"### {source_type}", summary, _table(reward_entries(source_type))]
    return blocks


def _command_blocks(command: str, cls: type) -> list[str]:
    """Names the keys that are just as in `rlhf train`, and gives a table of the rest."""
    train_entries, train_groups = entries(TrainConfig), by_group(TrainConfig)
    shared: list[str] = []
    own: list[Entry] = []
    for name, group in by_group(cls).items():
        is_whole_group = group == train_groups.get(name) and name != GENERAL
        if is_whole_group:
            shared.append(f"all of [`{name}`](#{name})")
        else:
            shared += [f"`{entry.key}`" for entry in group if entry in train_entries]
            own += [entry for entry in group if entry not in train_entries]
    return [f"## rlhf {command}", _table(own), f"Its other keys are as in `rlhf train`: {', '.join(shared)}."]


def _table(group: list[Entry]) -> str:
    rows = [("key", "default", "takes", "meaning"), ("---",) * 4]
    for entry in group:
        default = f"`{entry.default}`" if entry.default else ""
        rows.append((f"`{entry.key}`", default, _takes(entry.hint), entry.meaning))
    return "\n".join(_row(cells) for cells in rows)


def _takes(hint: object) -> str:
    words = []
    for option in alternatives(hint):
        if option == Seconds:
            words.append("a time")
        else:
            words += [f"`{choice}`" for choice in choices_of(option)] or [describe(option)]
    return " or ".join(words)


def _row(cells: tuple[str, ...]) -> str:
    return "| " + " | ".join(cell.replace("|", "\\|") for cell in cells) + " |"


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
