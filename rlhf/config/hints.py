"""Questions about the type hints of the schema. A hint is a value such as `int | None` or `list[str]`."""

import dataclasses
import functools
import types
from collections.abc import Iterable
from typing import Annotated, Any, Literal, TypeGuard, Union, get_args, get_origin, get_type_hints

_type_hints = functools.cache(get_type_hints)


def field_types(cls: type) -> dict[str, object]:
    hints = _type_hints(cls, include_extras=True)
    return {field.name: hints[field.name] for field in dataclasses.fields(cls)}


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


def marks_of(hint: object) -> tuple[object, ...]:
    """What `Annotated` adds to a type: a `Range`, or `Duration`."""
    return get_args(hint)[1:] if get_origin(hint) is Annotated else ()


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


def is_map(hint: object) -> bool:
    return kind_of(hint) is dict or is_config_class(hint)


def is_group(hint: object) -> bool:
    """Whether a value of this type is always a map, whose keys are set one by one."""
    return all(is_map(option) for option in alternatives(hint) if option is not types.NoneType)
