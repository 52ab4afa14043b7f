"""The keys of a command, as its `--help` lists them."""

import textwrap

from rlhf.config.hints import choices_of, field_types
from rlhf.config.meanings import Entry, by_group, common_reward_entries, mcp_server_entries, reward_entries
from rlhf.config.presets import options
from rlhf.config.rewards import SOURCE_TYPES

WIDTH = 110
MEANING_COLUMN = 38
HEADING = "keys, with their defaults without a task (docs/keys.md says more about each):"


def keys_help(cls: type) -> str:
    paragraphs = [_presets(cls)]
    for name, group in by_group(cls).items():
        if name == "env":
            group += mcp_server_entries()
        if name == "reward":
            group += common_reward_entries()
            group += [entry for source_type in SOURCE_TYPES for entry in reward_entries(source_type)]
        paragraphs.append("\n".join(_line(entry) for entry in group))
    return "\n\n".join(filter(None, [HEADING, *paragraphs]))


def _presets(cls: type) -> str:
    """The names that `algo=`, `task=` and `reward=` take, where the command has those keys."""
    choices = {"algo": options("algo"), "task": options("task"), "reward": list(SOURCE_TYPES)}
    lines = [f"{key}={' | '.join(names)}" for key, names in choices.items() if key in field_types(cls)]
    return "\n".join(textwrap.fill(line, WIDTH, initial_indent="  ", subsequent_indent="    ") for line in lines)


def _line(entry: Entry) -> str:
    setting = f"  {entry.key}={entry.default}"
    meaning = entry.summary.replace("`", "")
    choices = choices_of(entry.hint)
    if len(choices) > 1:
        meaning += f" ({' | '.join(choices)})"

    indent = " " * MEANING_COLUMN
    wrapped = textwrap.fill(meaning, WIDTH, initial_indent=indent, subsequent_indent=indent, break_on_hyphens=False)
    if len(setting) < MEANING_COLUMN - 1:
        return setting + wrapped[len(setting) :]
    return f"{setting}\n{wrapped}"
