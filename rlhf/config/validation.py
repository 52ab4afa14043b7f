"""Plain values to a typed config and back. A wrong key or value is refused with the nearest valid one."""

import contextlib
import dataclasses
import difflib
import math
import numbers
import os
import re
import types
from collections.abc import Mapping
from typing import Any, Literal, TypeVar, cast, get_args

from rlhf.config.schema.fields import Duration, Range
from rlhf.config.schema.keys import (
    alternatives,
    choices_of,
    field_types,
    is_config_class,
    is_free_form,
    kind_of,
    marks_of,
    suggest,
)
from rlhf.config.schema.rewards import SOURCE_TYPES, RewardSource
from rlhf.config.secrets import redact_message
from rlhf.errors import UserError
from rlhf.types import Record

Config = TypeVar("Config")

SECONDS_IN = {"s": 1, "m": 60, "h": 3600, "d": 86400}


KIND_NAMES: dict[object, str] = {
    bool: "true or false",
    int: "a whole number",
    float: "a number",
    str: "text",
    dict: "a map",
    list: "a list",
    types.NoneType: "null",
}

MOST_SHOWN = 80


class WrongKind(Exception):
    """A value is not of this type, though it may be of another in the same union."""


def build(cls: type[Config], values: Mapping[str, object]) -> Config:
    """An instance of the dataclass `cls`, with defaults for the keys that `values` leaves out."""
    return cast(Config, convert(cls, values, ""))


def to_dict(config: object) -> Record:
    """The config as the dicts, lists and scalars that YAML and JSON hold. `build` takes them back."""
    return cast(Record, _to_plain(config))


def convert(hint: object, value: object, key: str) -> object:
    """`value` as the type `hint`. Errors name it as `key`."""
    if isinstance(value, os.PathLike):
        value = os.fspath(value)
    # In a union, the value's own type goes before any type that it could be turned into.
    own_type_first = sorted(alternatives(hint), key=lambda option: kind_of(option) is not type(value))
    for option in own_type_first:
        with contextlib.suppress(WrongKind):
            return _convert_one(option, value, key)
    raise UserError(wrong_value(key, hint, value))


def accepts(hint: object, value: object) -> bool:
    try:
        convert(hint, value, "")
    except UserError:
        return False
    return True


def _to_plain(value: object) -> object:
    if dataclasses.is_dataclass(value):
        return {field.name: _to_plain(getattr(value, field.name)) for field in dataclasses.fields(value)}
    if isinstance(value, dict):
        return {name: _to_plain(item) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [_to_plain(item) for item in value]
    return value


def _convert_one(hint: object, value: object, key: str) -> object:
    kind = kind_of(hint)
    if hint is Any:
        return _free_form(value, key)
    if kind in (int, float):
        return _number(hint, value)
    if kind is Literal:
        return _choice(hint, value)
    if kind in (list, tuple):
        return _sequence(hint, value, key)
    if kind is str and isinstance(value, str):
        return str(value)
    if kind in (bool, types.NoneType) and type(value) is kind:
        return value
    if not isinstance(value, Mapping):
        raise WrongKind
    if kind is dict:
        return _map(hint, value, key)
    if kind is RewardSource:
        return _reward_source(value, key)
    if is_config_class(kind):
        return _instance(kind, value, key)
    raise WrongKind


def _instance(cls: type, values: Mapping[str, object], key: str) -> object:
    prefix = f"{key}." if key else ""
    hints = field_types(cls)
    for name in values:
        if name not in hints:
            raise UserError(f"There is no key {prefix}{name}. {suggest(name, hints, prefix)}")
    converted = {name: convert(hints[name], value, prefix + name) for name, value in values.items()}
    return cls(**converted)


def _reward_source(values: Mapping[str, object], key: str) -> object:
    name = key.rpartition(".")[2]
    implied_type = "function" if values.get("path") else name
    source_type = values.get("type") or implied_type
    if not isinstance(source_type, str) or source_type not in SOURCE_TYPES:
        raise UserError(
            f"{key}: there is no reward type {show(source_type)}. {suggest(source_type, SOURCE_TYPES)} "
            f"A source with a name of your own needs {key}.type or {key}.path."
        )
    return _instance(SOURCE_TYPES[source_type], {**values, "type": source_type}, key)


def _map(hint: object, values: Mapping[str, object], key: str) -> dict[object, object]:
    name_type, value_type = get_args(hint)
    return {
        convert(name_type, name, f"A name in {key}"): convert(value_type, value, f"{key}.{name}")
        for name, value in values.items()
    }


def _sequence(hint: object, value: object, key: str) -> list[object] | tuple[object, ...]:
    if hint == list[str] and isinstance(value, str):
        return [value]
    if not isinstance(value, list | tuple):
        raise WrongKind
    is_list = kind_of(hint) is list
    item_types = get_args(hint) * len(value) if is_list else get_args(hint)
    if len(value) != len(item_types):
        raise WrongKind
    items = [convert(item_types[index], item, f"{key}[{index}]") for index, item in enumerate(value)]
    return items if is_list else tuple(items)


def _choice(hint: object, value: object) -> object:
    # The types must match too, because True == 1.
    if any(value == choice and type(value) is type(choice) for choice in get_args(hint)):
        return value
    raise WrongKind


def _number(hint: object, value: object) -> float:
    marks = marks_of(hint)
    try:
        if isinstance(value, str):  # YAML reads 1e-5 as text.
            value = _seconds(value) if Duration in marks else float(value)
        if isinstance(value, bool) or not isinstance(value, numbers.Real) or not math.isfinite(value):
            raise WrongKind
    except (ValueError, OverflowError):
        raise WrongKind from None
    number = int(cast(float, value)) if kind_of(hint) is int else float(value)
    is_in_range = all(number in mark for mark in marks if isinstance(mark, Range))
    if number != value or not is_in_range:
        raise WrongKind
    return number


def _seconds(text: str) -> float:
    clock = re.fullmatch(r"(\d+):([0-5]\d):([0-5]\d)", text)
    if clock:
        hours, minutes, seconds = map(int, clock.groups())
        return 3600 * hours + 60 * minutes + seconds
    number, unit = text[:-1], text[-1:]
    return float(number) * SECONDS_IN[unit] if unit in SECONDS_IN else float(text)


def _free_form(value: object, key: str) -> object:
    """A copy of a value of the user's own, which the run's config.yaml must be able to hold."""
    if value is None:
        return None
    if isinstance(value, Mapping):
        return {name: convert(Any, item, f"{key}.{name}") for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [convert(Any, item, key) for item in value]
    if isinstance(value, float) and math.isnan(value):
        raise WrongKind  # It differs from itself, so the run would never match its own config.
    for kind in (bool, int, float, str):
        if isinstance(value, kind):
            return kind(value)
    raise WrongKind


def wrong_value(key: str, hint: object, value: object) -> str:
    problem = f"{key or 'The config'} must be {describe(hint)}, not {show(value)}."
    return f"{problem} {_advice(hint, value)}".rstrip()


def describe(hint: object) -> str:
    """What a key of this type takes, such as "a whole number (at least 1) or null"."""
    return " or ".join(_describe_one(option) for option in alternatives(hint))


def show(value: object) -> str:
    text = "null" if value is None else redact_message(repr(value))
    return text if len(text) <= MOST_SHOWN else text[: MOST_SHOWN - 3] + "..."


def _describe_one(hint: object) -> str:
    kind = kind_of(hint)
    if is_free_form(hint):
        return "text, a number, true, false, null, a list or a map"
    if Duration in marks_of(hint):
        return "a time above 0, such as 90s, 30m, 12h, 2d or HH:MM:SS"
    if kind is Literal:
        return " or ".join(choices_of(hint))
    if kind is tuple:
        return f"a list of {len(get_args(hint))} values"
    if is_config_class(kind):
        return f"a map of the keys {', '.join(field_types(kind))}"
    bounds = "".join(f" ({mark})" for mark in marks_of(hint) if isinstance(mark, Range))
    return KIND_NAMES[kind] + bounds


def _advice(hint: object, value: object) -> str:
    choices = choices_of(hint)
    if value == "k1" and "k3" in choices:
        return "As a loss, k1 has an expected gradient of zero; algo.kl.placement=token puts it in the reward."
    if isinstance(value, str):
        nearest = difflib.get_close_matches(value.lower(), choices, n=1)
        return f"Did you mean {nearest[0]}?" if nearest else ""
    if str not in alternatives(hint):
        return ""
    if isinstance(value, int | float):
        return "Put it in quotes."
    if isinstance(value, dict | list):
        return "If it is text with brackets or a colon, put it in quotes."
    return ""
