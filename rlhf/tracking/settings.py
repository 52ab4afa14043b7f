"""The settings that a tracker gets. It is someone else's server, so free text goes there only from the keys below."""

from rlhf.config.schema.fields import PUBLIC
from rlhf.config.schema.keys import Key, choices_of, find_type, has_mark
from rlhf.config.schema.stages import STAGE_CONFIGS
from rlhf.config.secrets import hide
from rlhf.types import Kind, Record


def tracked_settings(config: Record, kind: Kind) -> Record:
    """Numbers, switches, choices and names. Prompts, templates, addresses and commands stay in the run's folder."""
    return _kept(hide(config), STAGE_CONFIGS[kind], ())


def _kept(values: Record, config_class: type, group: Key) -> Record:
    kept = {}
    for name, value in values.items():
        key = (*group, name)
        is_a_choice = value in choices_of(find_type(config_class, key))
        if has_mark(config_class, key, PUBLIC) or not _holds_text(value) or is_a_choice:
            kept[name] = value
        elif isinstance(value, dict):
            kept[name] = _kept(value, config_class, key)
    return kept


def _holds_text(value: object) -> bool:
    if isinstance(value, dict):
        return any(map(_holds_text, value.values()))
    return any(map(_holds_text, value)) if isinstance(value, list) else isinstance(value, str)
