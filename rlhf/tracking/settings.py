"""The settings that a tracker gets. It is someone else's server, so free text goes there only from the keys below."""

import pkgutil

from rlhf.config.diff import CONFIG_CLASSES
from rlhf.config.schema.keys import Key, choices_of, find_type, matches
from rlhf.config.secrets import hide
from rlhf.types import Kind, Record

# They say what was trained on what.
NAMES = (
    "task",
    *(f"{group}.name" for group in ("model", "critic", "teacher", "algo", "env")),
    "*.revision",
    "model.lora.targets",
    "algo.*.name",
    "algo.*.path",
    "data.train",
    "data.eval",
    "data.config",
    "data.split",
    "data.eval_split",
    "env.path",
    "env.tools",
    "reward.*.type",
    "reward.*.path",
    "reward.*.name",
    "reward.*.model",
)


def tracked_settings(config: Record, kind: Kind) -> Record:
    """Numbers, switches, choices and names. Prompts, templates, addresses and commands stay in the run's folder."""
    return _kept(hide(config), pkgutil.resolve_name(CONFIG_CLASSES[kind]), ())


def _kept(values: Record, config_class: type, group: Key) -> Record:
    kept = {}
    for name, value in values.items():
        key = (*group, name)
        if matches(key, NAMES) or not _holds_text(value) or value in choices_of(find_type(config_class, key)):
            kept[name] = value
        elif isinstance(value, dict):
            kept[name] = _kept(value, config_class, key)
    return kept


def _holds_text(value: object) -> bool:
    if isinstance(value, dict):
        return any(map(_holds_text, value.values()))
    return any(map(_holds_text, value)) if isinstance(value, list) else isinstance(value, str)
