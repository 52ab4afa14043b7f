"""Reads `key=value` arguments. The key's type says how: text stays exactly as typed, with no quoting needed."""

import contextlib
import itertools
import json
import math
import re
from collections.abc import Iterable

from rlhf.config.layers import REMOVE, REWARD_SOURCES, Deferred, Layer, to_layer
from rlhf.config.schema.keys import alternatives, entry_type, is_free_form, item_type, key_type, map_type
from rlhf.config.schema.limits import MAX_NESTING, MAX_RUNS, check_number_of_runs
from rlhf.config.validation import accepts
from rlhf.errors import UserError

QUOTED = r"""'(?:\\.|[^'\\])*'|"(?:\\.|[^"\\])*\""""
# Quoted text, an escaped comma, or one character. A quote counts only where an item starts, so that an apostrophe is
# an ordinary letter.
TOKEN = re.compile(rf"(?<![^\[{{(,: ])(?:{QUOTED})|\\,|.", re.DOTALL)
MAP_ENTRY = re.compile(rf"({QUOTED}|[^:]+?)\s*:\s*(.*)", re.DOTALL)
# Its groups are the fraction and the exponent. `007` is no number.
NUMBER = re.compile(r"[-+]?(?:(?:0|[1-9][0-9]{0,99})(\.[0-9]*)?|(\.[0-9]+))([eE][-+]?[0-9]+)?")
SWEEP_FUNCTION = re.compile(r"(range|choice|glob|sort)\(.*\)")
WORDS = {"null": None, "true": True, "false": False}
DEPTH_CHANGE = {"[": 1, "{": 1, "(": 1, "]": -1, "}": -1, ")": -1}


def parse_overrides(cls: type, arguments: Iterable[str]) -> Layer:
    layer: Layer = {}
    for argument in arguments:
        layer |= _parse_override(cls, argument)
    return layer


def expand_sweeps(arguments: list[str], options: dict[str, list[str]]) -> list[list[str]]:
    """One list of arguments for each combination of the swept values. `options` holds the names that `glob` matches."""
    axes = [_swept_arguments(argument, options) for argument in arguments]
    swept_keys = [axis[0].partition("=")[0] for axis in axes if len(axis) > 1]
    check_number_of_runs(math.prod(map(len, axes)), f"The sweep over {', '.join(swept_keys)}")
    return [list(combination) for combination in itertools.product(*axes)]


def read_scalar(text: str, hint: object) -> object:
    """The number, truth value or null that `text` spells, unless the key would rather have the text."""
    number = NUMBER.fullmatch(text)
    value: object = WORDS.get(text.lower(), text)
    if text == "None" and accepts(hint, None):
        value = None
    if number:
        value = float(text) if any(number.groups()) else int(text)
    prefers_text = accepts(hint, "any text") and not accepts(hint, value)
    return text if prefers_text else value


def _parse_override(cls: type, argument: str) -> Layer:
    name, equals, text = argument.partition("=")
    key = tuple(name.lstrip("+~").split("."))
    if name.startswith("~"):
        key_type(cls, key)
        return {key: REMOVE}
    if not equals or not name:
        raise UserError(f"Expected key=value, not {argument!r}. Put a value that holds spaces in quotes.")

    hint = key_type(cls, key)
    takes_commas = key != ("task",) and (str in alternatives(hint) or is_free_form(hint))
    if not takes_commas and len(_split_items(text)) > 1:
        as_a_list = f"{name}=[{text}] is a list, and " if _list_item_type(hint) else ""
        raise UserError(f"{argument} gives several values: {as_a_list}--multirun starts one run for each.")
    if (_is_list(text, hint) or _is_map(text, hint)) and _depth(text) > MAX_NESTING:
        raise UserError(f"{name} is nested more than {MAX_NESTING} levels deep, which is the limit.")
    return to_layer(cls, _read_value(text, hint), key)


def _swept_arguments(argument: str, options: dict[str, list[str]]) -> list[str]:
    name, equals, text = argument.partition("=")
    if not equals:
        return [argument]
    if SWEEP_FUNCTION.fullmatch(text):
        values = _hydra_sweep(argument, options.get(name.lstrip("+"), []))
    else:
        values = _split_items(text)
    return [f"{name}={value}" for value in values]


def _hydra_sweep(argument: str, names: list[str]) -> list[str]:
    """The values of `key=range(...)`, `choice(...)`, `sort(...)` or `glob(...)`, which picks from `names`."""
    from hydra.core.override_parser.overrides_parser import OverridesParser
    from hydra.core.override_parser.types import Glob
    from hydra.errors import HydraException

    try:
        override = OverridesParser.create().parse_override(f"key={argument.partition('=')[2]}")
        sweep = override.value()
        every_value = sweep.filter(names) if isinstance(sweep, Glob) else override.sweep_string_iterator()
        values = list(itertools.islice(every_value, MAX_RUNS + 1))  # Enough to tell that there are too many.
    except (HydraException, ValueError) as error:
        raise UserError(f"Cannot sweep over {argument}: {error}") from None
    if not values:
        raise UserError(f"The sweep {argument} is empty.")
    return values


def _read_value(text: str, hint: object) -> object:
    if re.fullmatch(QUOTED, text, re.DOTALL):
        quote = text[0]
        return text[1:-1].replace(f"\\{quote}", quote)
    if not _is_list(text, hint) and not _is_map(text, hint):
        return Deferred(text) if text.startswith("${") and not accepts(hint, text) else read_scalar(text, hint)
    if '"' in text:  # JSON's escapes are the way to write a line break in a list.
        with contextlib.suppress(ValueError):
            return json.loads(text)

    inside = text[1:-1]
    items = [item.strip() for item in _split_items(inside)] if inside.strip() else []
    if _is_list(text, hint):
        return [_read_value(item, _list_item_type(hint)) for item in items]

    entries = {}
    for item in items:
        entry = MAP_ENTRY.fullmatch(item)
        if not entry:  # It is text in braces, such as `{prompt}`.
            return text
        name = str(_read_value(entry[1], str))
        entries[name] = _read_value(entry[2], entry_type(hint, name))
    return entries


def _is_list(text: str, hint: object) -> bool:
    return text.startswith("[") and text.endswith("]") and _list_item_type(hint) is not None


def _is_map(text: str, hint: object) -> bool:
    return text.startswith("{") and text.endswith("}") and map_type(hint) is not None


def _list_item_type(hint: object) -> object | None:
    return str if hint == REWARD_SOURCES else item_type(hint)  # `reward=[a,b]` lists names.


def _split_items(text: str) -> list[str]:
    """Cuts at the commas outside brackets and quotes. A backslash keeps a comma."""
    items = [""]
    depth = 0
    for token in TOKEN.findall(text):
        depth += DEPTH_CHANGE.get(token, 0)
        if depth <= 0 and token == ",":
            items.append("")
        elif depth <= 0 and token == "\\,":
            items[-1] += ","
        else:
            items[-1] += token
    return items


def _depth(text: str) -> int:
    changes = (DEPTH_CHANGE.get(token, 0) for token in TOKEN.findall(text))
    return max(itertools.accumulate(changes))
