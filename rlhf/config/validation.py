"""Plain values to a typed config and back. pydantic checks each value, and its error is given the value's key."""

import dataclasses
import functools
import math
import numbers
import os
import re
from collections.abc import Mapping
from contextlib import suppress
from typing import Any, TypeVar, cast

from pydantic import ConfigDict, TypeAdapter, ValidationError

from rlhf.config.schema.fields import Seconds
from rlhf.config.schema.keys import (
    alternatives,
    find_type,
    is_config_class,
    is_group,
    item_type,
    kind_of,
    map_type,
    names_inside,
    suggest,
)
from rlhf.config.schema.rewards import SOURCE_TYPES, RewardSource
from rlhf.config.secrets import redact_message
from rlhf.errors import UserError
from rlhf.types import Record

Config = TypeVar("Config")

SECONDS_IN = {"s": 1, "m": 60, "h": 3600, "d": 86400}
ADVICE: dict[object, str] = {
    bool: "Write true or false.",
    str: "Put text in quotes if it looks like a number, or holds brackets.",
    Seconds: "A time is written as 90s, 30m, 12h, 2d or HH:MM:SS.",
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
    if isinstance(value, Mapping) and map_type(hint):
        return _convert_map(map_type(hint), value, key)
    if is_group(hint):
        keys = f" Choose from: {', '.join(names_inside(hint))}." if is_config_class(hint) else ""
        raise UserError(f"{key} must be a map, not {show(value)}. Write {key}.KEY=VALUE.{keys}")
    given = value
    if isinstance(value, list | tuple) and item_type(hint):
        items = [convert(item_type(hint), item, f"{key}[{index}]") for index, item in enumerate(value)]
        value = tuple(items) if tuple in map(kind_of, alternatives(hint)) else items
    elif not isinstance(value, Mapping | list | tuple):
        value = _scalar(hint, value, key)
    try:
        return _adapter(hint).validate_python(value)
    except ValidationError as error:
        problems = " or ".join(dict.fromkeys(problem["msg"] for problem in error.errors()))
        problems = problems.replace("or Input should be", "or")  # Each member of a union has its own.
        advice = [ADVICE[option] for option in alternatives(hint) if option in ADVICE]
        raise UserError(" ".join([f"{key} cannot be {show(given)}. {problems}.", *advice])) from None


def accepts(hint: object, value: object) -> bool:
    try:
        convert(hint, value, "")
    except UserError:
        return False
    return True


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
def _adapter(hint: Any) -> TypeAdapter[object]:
    """Strict, or true would pass for 1, and 1 for true."""
    return TypeAdapter(hint, config=ConfigDict(strict=True, allow_inf_nan=False))


def _convert_map(hint: object, values: Mapping[str, object], key: str) -> object:
    if hint is RewardSource:
        source_type = _source_type(values, key)
        hint, values = SOURCE_TYPES[source_type], {**values, "type": source_type}
    prefix = f"{key}." if key else ""
    entries = {}
    for name, value in values.items():
        inner = find_type(hint, (name,))
        if inner is None:
            raise UserError(f"There is no key {prefix}{name}. {suggest(name, names_inside(hint), prefix)}")
        if hint is not Any:
            convert(str, name, f"A name in {key}")
        entries[name] = convert(inner, value, f"{prefix}{name}")
    return hint(**entries) if is_config_class(hint) else entries


def _source_type(values: Mapping[str, object], key: str) -> str:
    implied_type = "function" if values.get("path") else key.rpartition(".")[2]
    source_type = values.get("type") or implied_type
    if not isinstance(source_type, str) or source_type not in SOURCE_TYPES:
        raise UserError(
            f"{key}: there is no reward type {show(source_type)}. {suggest(source_type, SOURCE_TYPES)} "
            "A source with a name of your own needs a type or a path, as in reward.mine.path=file.py:function."
        )
    return source_type


def _scalar(hint: object, value: object, key: str) -> object:
    """In a type that a run's config.yaml can hold, with our short forms written out."""
    options = alternatives(hint)
    if isinstance(value, str | os.PathLike):
        text = str(os.fspath(value))
        if str in options or Any in options:
            return text
        if list[str] in options:
            return [text]
        with suppress(ValueError):
            return _seconds(text) if Seconds in options else _number(hint, float(text))
        return text
    if isinstance(value, bool | None):
        return value
    with suppress(OverflowError):
        # NaN differs from itself, so a run would never match its own config.
        if isinstance(value, numbers.Real) and not math.isnan(value):
            return _number(hint, cast(float, value))
    raise UserError(f"{key} cannot be {show(value)}. Give text, a finite number, true, false, null, a list or a map.")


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
