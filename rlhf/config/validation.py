"""Plain values to a typed config and back, through pydantic. A wrong key or value is refused in the user's terms."""

import dataclasses
import difflib
import functools
import math
import numbers
import os
import re
import sys
import types
from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import Any, Literal, TypeVar, cast, get_args

from annotated_types import Interval
from pydantic import ConfigDict, TypeAdapter, ValidationError

from rlhf.config.schema.fields import Seconds
from rlhf.config.schema.keys import (
    alternatives,
    choices_of,
    field_types,
    find_type,
    inner_type,
    is_config_class,
    is_free_form,
    item_type,
    kind_of,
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


def build(cls: type[Config], values: Mapping[str, object]) -> Config:
    """An instance of the dataclass `cls`, with defaults for the keys that `values` leaves out."""
    return cast(Config, convert(cls, values, ""))


def to_dict(config: object) -> Record:
    """The config as the dicts, lists and scalars that YAML and JSON hold. `build` takes them back."""
    return cast(Record, _to_plain(config))


def convert(hint: object, value: object, key: str) -> object:
    """`value` as the type `hint`. Errors name it as `key`."""
    value = _prepared(hint, value, key)
    try:
        return _adapter(hint).validate_python([value])[0]
    except ValidationError as error:
        # Each member of a union reports a problem. The one that got furthest in is the one that was meant.
        problems = [_explain(hint, value, key, problem["loc"][1:]) for problem in error.errors()]
        raise UserError(max(problems, key=lambda problem: problem[0])[1]) from None


def accepts(hint: object, value: object) -> bool:
    try:
        convert(hint, value, "")
    except UserError:
        return False
    return True


def describe(hint: object) -> str:
    """What a key of this type takes, such as "a whole number (at least 1) or null"."""
    return " or ".join(_describe_one(option) for option in alternatives(hint))


def show(value: object) -> str:
    text = "null" if value is None else redact_message(repr(value))
    return text if len(text) <= MOST_SHOWN else text[: MOST_SHOWN - 3] + "..."


def _to_plain(value: object) -> object:
    if dataclasses.is_dataclass(value):
        return {field.name: _to_plain(getattr(value, field.name)) for field in dataclasses.fields(value)}
    if isinstance(value, dict):
        return {name: _to_plain(item) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [_to_plain(item) for item in value]
    return value


@functools.cache
def _adapter(hint: Any) -> TypeAdapter[list[object]]:
    """For a list of such values, because pydantic takes no `config` for a dataclass by itself."""
    return TypeAdapter(list[hint], config=ConfigDict(extra="forbid", allow_inf_nan=False))


def _prepared(hint: object, value: object, key: str) -> object:
    """A copy in the types that a run's config.yaml can hold, with our short forms written out."""
    if hint is None:  # It has no place in the schema, which pydantic will report.
        return value
    if hint is RewardSource and isinstance(value, Mapping):
        return _reward_source(value, key)
    if isinstance(value, Mapping):
        return {name: _prepared(find_type(hint, (name,)), item, _inside(key, name)) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [_prepared(item_type(hint), item, _inside(key, index)) for index, item in enumerate(value)]
    if not _is_plain(hint, value):
        raise UserError(_wrong_value(key, hint, value))
    if isinstance(value, str | os.PathLike):
        return _from_text(hint, str(os.fspath(value)))
    return value if isinstance(value, bool | None) else _number(hint, cast(float, value))


def _is_plain(hint: object, value: object) -> bool:
    """Whether the key can take such a scalar at all. pydantic would take true for 1, and 1 for true."""
    takes_bool = bool in alternatives(hint)
    if isinstance(value, bool):
        return takes_bool or is_free_form(hint)
    if takes_bool:
        return value is None or (isinstance(value, str) and value in choices_of(hint))
    if isinstance(value, int):
        return abs(value) <= sys.float_info.max
    if isinstance(value, numbers.Real):
        return not math.isnan(value)  # It differs from itself, so a run would never match its own config.
    return value is None or isinstance(value, str | os.PathLike)


def _reward_source(values: Mapping[str, object], key: str) -> object:
    name = key.rpartition(".")[2]
    implied_type = "function" if values.get("path") else name
    source_type = values.get("type") or implied_type
    if not isinstance(source_type, str) or source_type not in SOURCE_TYPES:
        raise UserError(
            f"{key}: there is no reward type {show(source_type)}. {suggest(source_type, SOURCE_TYPES)} "
            f"A source with a name of your own needs {key}.type or {key}.path."
        )
    return convert(SOURCE_TYPES[source_type], {**values, "type": source_type}, key)


def _from_text(hint: object, text: str) -> object:
    options = alternatives(hint)
    if str in options or Any in options:
        return text
    if list[str] in options:
        return [text]
    with suppress(ValueError):
        return _seconds(text) if Seconds in options else _number(hint, float(text))
    return text


def _number(hint: object, value: float) -> float:
    """As Python's own type. 1e3 is a whole number too, where the key takes one."""
    takes_int = int in map(kind_of, alternatives(hint))
    is_whole = isinstance(value, numbers.Integral) or (takes_int and float(value).is_integer())
    return int(value) if is_whole else float(value)


def _seconds(text: str) -> float:
    if clock := re.fullmatch(r"(\d+):([0-5]\d):([0-5]\d)", text):
        hours, minutes, seconds = map(int, clock.groups())
        return 3600 * hours + 60 * minutes + seconds
    number, unit = text[:-1], text[-1:]
    return float(number) * SECONDS_IN[unit] if unit in SECONDS_IN else float(text)


def _inside(key: str, name: str | int) -> str:
    return f"{key}[{name}]" if isinstance(name, int) else f"{key}.{name}".removeprefix(".")


def _explain(hint: object, value: Any, key: str, location: Iterable[str | int]) -> tuple[int, str]:
    """How deep a problem lies, and the words for it. pydantic's `location` also names the members of unions."""
    depth = 0
    for name in location:
        names = value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ()
        if name not in names:
            continue
        depth += 1
        if isinstance(value, dict) and not isinstance(name, str):
            return depth, _wrong_value(f"A name in {key}", str, name)
        inner = inner_type(hint, name)
        if inner is None:
            valid = [one for cls in alternatives(hint) if is_config_class(cls) for one in field_types(cls)]
            return depth, f"There is no key {_inside(key, name)}. {suggest(name, valid, _inside(key, ''))}"
        hint, value, key = inner, value[name], _inside(key, name)
    return depth, _wrong_value(key, hint, value)


def _wrong_value(key: str, hint: object, value: object) -> str:
    problem = f"{key or 'The config'} must be {describe(hint)}, not {show(value)}."
    return f"{problem} {_advice(hint, value)}".rstrip()


def _describe_one(hint: object) -> str:
    kind = kind_of(hint)
    if is_free_form(hint):
        return "text, a number, true, false, null, a list or a map"
    if hint == Seconds:
        return "a time above 0, such as 90s, 30m, 12h, 2d or HH:MM:SS"
    if kind is Literal:
        return " or ".join(choices_of(hint))
    if kind is tuple:
        return f"a list of {len(get_args(hint))} values"
    if is_config_class(kind):
        return f"a map of the keys {', '.join(field_types(kind))}"
    return KIND_NAMES[kind] + "".join(f" ({_bounds(part)})" for part in get_args(hint) if isinstance(part, Interval))


def _bounds(interval: Interval) -> str:
    bounds = {"at least": interval.ge, "above": interval.gt, "at most": interval.le, "below": interval.lt}
    return ", ".join(f"{words} {bound}" for words, bound in bounds.items() if bound is not None)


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
