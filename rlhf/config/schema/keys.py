"""Walks the schema: which dotted keys exist, and the type of each. A hint is a value such as `int | None`."""

import dataclasses
import difflib
import functools
import types
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, TypeGuard, Union, get_args, get_origin

import yaml

from rlhf.config.schema.fields import Mark
from rlhf.config.schema.limits import MAX_NESTING
from rlhf.config.schema.rewards import SOURCE_TYPES, RewardSource
from rlhf.errors import UserError
from rlhf.types import Record

Key = tuple[str, ...]
"""`("algo", "kl", "coef")` is `algo.kl.coef`."""

# A wheel holds configs/ inside the package. A checkout, which need not be installed, holds it beside the package.
_PACKAGE = Path(__file__).parents[2]
CONFIGS_DIR = _PACKAGE / "configs" if (_PACKAGE / "configs").is_dir() else _PACKAGE.parent / "configs"


@functools.cache
def field_types(cls: type) -> dict[str, object]:
    return {field.name: field.type for field in dataclasses.fields(cls)}


def is_config_class(hint: object) -> TypeGuard[type]:
    return dataclasses.is_dataclass(hint)


def alternatives(hint: object) -> tuple[object, ...]:
    """The members of a union, or else the hint alone."""
    is_union = get_origin(hint) in (Union, types.UnionType)
    return get_args(hint) if is_union else (hint,)


def union_of(hints: Iterable[object]) -> object | None:
    members = tuple(hints)
    return Union[members] if members else None  # noqa: UP007


def kind_of(hint: object) -> object:
    """`list` for `list[str]`, and `int` for `Count`."""
    if get_origin(hint) is Annotated:
        return kind_of(get_args(hint)[0])
    return get_origin(hint) or hint


def choices_of(hint: object) -> list[str]:
    """The values that the hint lists with `Literal`."""
    literals = [option for option in alternatives(hint) if kind_of(option) is Literal]
    return [str(choice) for literal in literals for choice in get_args(literal)]


def is_free_form(hint: object) -> bool:
    """Whether the key takes whatever YAML can hold, as the entries of a `kwargs` do."""
    return Any in alternatives(hint)


def item_type(hint: object) -> object | None:
    """The type of a list's items, or None where `hint` takes no list."""
    if is_free_form(hint):
        return Any
    lists = [option for option in alternatives(hint) if kind_of(option) in (list, tuple)]
    return union_of(get_args(option)[0] for option in lists)


def map_type(hint: object) -> object | None:
    """The member of `hint` that takes a map, if any."""
    maps = (option for option in alternatives(hint) if kind_of(option) in (dict, Any) or is_config_class(option))
    return next(maps, None)


def is_group(hint: object) -> bool:
    """Whether a value of this type is always a map, whose keys are set one by one."""
    return not is_free_form(hint) and all(map(map_type, alternatives(hint)))


def find_type(hint: object, key: Key) -> object | None:
    """The type of the value at `key` inside a `hint`, or None where there is no such key."""
    for name in key:
        hint = union_of(child for option in alternatives(hint) for child in _children(option, name))
        if hint is None:
            return None
    return hint


def key_type(cls: type, key: Key, value: object = None) -> object:
    """Like `find_type`, but refuses an unknown key. Its `value` may hold the rest of another trainer's key."""
    if len(key) > MAX_NESTING:
        raise UserError(f"A key under {key[0]} has more than {MAX_NESTING} parts, which is the limit.")
    hint = find_type(cls, key)
    if hint is None or "" in key:
        raise UserError(f"There is no key {'.'.join(key)}. {_counterpart(cls, key, value) or _way_out(cls, key)}")
    return hint


def entry_type(hint: object, name: str) -> object:
    """The type of a map's entry. Whether its key exists is checked later, where the full key is known."""
    return find_type(hint, tuple(name.split("."))) or find_type(hint, (name,)) or Any


def has_mark(hint: object, key: Key, marks: Mark) -> bool:
    """Whether `key`, or a group that holds it, has any of these marks."""
    for depth, name in enumerate(key):
        owners = [base for cls in _classes(find_type(hint, key[:depth])) for base in cls.__mro__]
        fields = [field for owner in filter(is_config_class, owners) for field in dataclasses.fields(owner)]
        if any(field.name == name and field.metadata.keys() & marks for field in fields):
            return True
    return False


def all_keys(cls: type, prefix: str = "") -> list[str]:
    """Every dotted key of a config class. A map of the user's own names counts as one key."""
    keys = []
    for name, hint in field_types(cls).items():
        if is_config_class(hint):
            keys += all_keys(hint, f"{prefix}{name}.")
        else:
            keys.append(prefix + name)
    return keys


def names_inside(hint: object) -> list[str]:
    return list(dict.fromkeys(name for cls in _classes(hint) for name in field_types(cls)))


def dotted(values: Mapping[str, object], prefix: str = "") -> Record:
    """Nested values by their dotted keys."""
    flat: Record = {}
    for name, value in values.items():
        if isinstance(value, dict) and value:
            flat |= dotted(value, f"{prefix}{name}.")
        else:
            flat[f"{prefix}{name}"] = value
    return flat


def suggest(word: object, valid: Iterable[str], prefix: str = "") -> str:
    """A sentence that names the nearest of the valid words, or else all of them."""
    valid = list(valid)
    nearest = difflib.get_close_matches(str(word).lower(), valid, n=1)
    if nearest:
        return f"Did you mean {prefix}{nearest[0]}?"
    return f"Choose from: {', '.join(valid)}."


@functools.cache
def counterparts() -> dict[str, list[str]]:
    """The names that TRL and verl have for our keys, by words that start with ours."""
    return yaml.safe_load((CONFIGS_DIR / "counterparts.yaml").read_text(encoding="utf-8"))


def _classes(hint: object) -> list[type]:
    # A source's type may be set after its other keys, so until the config is built it takes the keys of every type.
    if hint is RewardSource:
        return list(SOURCE_TYPES.values())
    return [option for option in alternatives(hint) if is_config_class(option)]


def _children(hint: object, name: str) -> list[object]:
    if hint is Any:
        return [hint]
    if kind_of(hint) is dict:
        return [get_args(hint)[1]]
    fields_by_class = [field_types(cls) for cls in _classes(hint)]
    return [fields[name] for fields in fields_by_class if name in fields]


def _counterpart(cls: type, key: Key, value: object) -> str:
    """A sentence on our key for one of TRL's or verl's, or nothing."""
    for given in dotted({".".join(key): value}):
        name = given.removeprefix("actor_rollout_ref.")
        for ours, theirs in counterparts().items():
            our_key = ours.split()[0].partition("=")[0].rstrip(",")
            if name in theirs and find_type(cls, tuple(our_key.split("."))):
                return f"In place of {given}, use {ours}."
    return ""


def _way_out(cls: type, key: Key) -> str:
    """A sentence on what the user may have meant by an unknown key."""
    known = 0
    while key[known] and find_type(cls, key[: known + 1]) is not None:
        known += 1
    prefix = "".join(f"{name}." for name in key[:known])
    siblings = names_inside(find_type(cls, key[:known]))
    if not siblings:
        return f"Write {prefix[:-1]}=VALUE."
    # The right name in the wrong group is a common mistake, but not inside a map of the user's own names.
    keys = all_keys(cls)
    is_in_a_map = any(prefix.startswith(f"{other}.") for other in keys)
    for start in range(0 if is_in_a_map else len(key)):
        ending = "." + ".".join(key[start:])
        if elsewhere := [other for other in keys if f".{other}".endswith(ending)]:
            return f"Did you mean {' or '.join(elsewhere)}?"
    return suggest(key[known], siblings, prefix)
