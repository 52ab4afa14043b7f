"""The keys of a command, as its `--help` lists them."""

import json
import textwrap

from rlhf.config.build import field_types, to_dict
from rlhf.config.keys import dotted
from rlhf.config.presets import options
from rlhf.config.rewards import SOURCE_TYPES


def keys_help(cls: type) -> str:
    choices = {"algo": options("algo"), "task": options("task"), "reward": list(SOURCE_TYPES)}
    lines = [f"{group}={' | '.join(names)}" for group, names in choices.items() if group in field_types(cls)]
    groups: dict[str, list[str]] = {}
    for key, value in dotted(to_dict(cls())).items():
        if key not in choices:
            text = value if isinstance(value, str) else json.dumps(value, separators=(",", ":"))
            groups.setdefault(key.partition(".")[0], []).append(f"{key}={text}")
    lines += ["  ".join(keys) for keys in groups.values()]
    wrapped = (textwrap.fill(line, 100, initial_indent="  ", subsequent_indent="    ") for line in lines)
    return "keys, with their defaults without a task (docs/configuration.md explains them):\n" + "\n".join(wrapped)
