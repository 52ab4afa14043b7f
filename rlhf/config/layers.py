"""A layer is what one source (a preset, a file, the command line) sets. Layers are applied one over another."""

import copy
from collections.abc import Mapping
from dataclasses import dataclass
from typing import cast

from rlhf.config.schema.algo import AlgoConfig
from rlhf.config.schema.keys import Key, find_type, is_group, key_type, suggest
from rlhf.config.schema.rewards import RewardSource
from rlhf.config.validation import convert, show
from rlhf.errors import UserError
from rlhf.types import Record

Layer = dict[Key, object]

REWARD_SOURCES = dict[str, RewardSource]
"""The type of the key `reward`."""
REMOVE = object()
"""The value of `~key`."""


class RunsLayer(Layer):
    """One that a run has stored, and that no user wrote."""


@dataclass(frozen=True)
class Deferred:
    """A value that is known only once every layer is in, as Hydra spells it."""

    text: str


MISSING = Deferred("???")


@dataclass(eq=False)
class Selection:
    """The value of `reward=[a,b]`: of the sources that lower layers set, only these stay."""

    names: tuple[str, ...]

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Selection) and set(self.names) == set(other.names)


def to_layer(cls: type, value: object, key: Key = ()) -> Layer:
    """The single keys that `value` sets when it is given for `key`. Maps may be nested, dotted or both."""
    hint = key_type(cls, key, value)
    if hint is AlgoConfig and isinstance(value, str | Deferred):
        return {(*key, "name"): value}
    if isinstance(value, Deferred):
        return {key: value}
    if hint in (REWARD_SOURCES, RewardSource) and isinstance(value, str) and ".py:" in value:
        name = "mine" if key[-1] in ("reward", "path") else key[-1]
        raise UserError(f"A reward function is the path of a named source. Write reward.{name}.path={value}")
    if hint == REWARD_SOURCES and isinstance(value, str | list | tuple):
        names = cast(list[str], convert(list[str], value, ".".join(key)))
        return {key: Selection(tuple(names))}
    if not is_group(hint):
        return {key: value}
    if not isinstance(value, Mapping):
        return {key: convert(hint, value, ".".join(key))}
    if key and not value:  # It can still add something, as `reward: {math: {}}` does.
        return {key: {}}

    layer: Layer = {}
    for name, item in value.items():
        names = [name] if hint == Record else str(name).split(".")  # A name of the user's own may hold dots.
        for inner, setting in to_layer(cls, item, (*key, *names)).items():
            earlier = layer.setdefault(inner, setting)
            if earlier is not setting and earlier != setting:  # In its dotted and in its nested form.
                raise UserError(f"{'.'.join(inner)} is set twice, to {show(earlier)} and {show(setting)}. Keep one.")
    return layer


def only_known(cls: type, layer: Layer) -> Layer:
    return {key: value for key, value in layer.items() if find_type(cls, key) is not None}


def merge(*layers: Layer) -> Record:
    """The nested values that the layers add up to. Later ones win."""
    values: Record = {}
    for layer in layers:
        # A selection goes first, so that it never takes away a source that its own layer adds.
        selections_first = sorted(layer.items(), key=lambda setting: not isinstance(setting[1], Selection))
        for key, value in selections_first:
            _put(values, key, value)
    return values


def _put(values: Record, key: Key, value: object) -> None:
    *groups, name = key
    for group in groups:
        if isinstance(values.get(group), Deferred) and values[group] != MISSING:
            raise UserError(f"{'.'.join(key)} lies inside {values[group].text}. Set the key that it refers to.")
        if not isinstance(values.get(group), dict):
            values[group] = {}
        values = values[group]

    if value is REMOVE:
        if groups == ["reward"] and name not in values:
            advice = suggest(name, values) if values else ""
            raise UserError(f"~reward.{name}: there is no such source. {advice}")
        values.pop(name, None)
    elif isinstance(value, Selection):
        earlier = values[name] if isinstance(values.get(name), dict) else {}
        values[name] = {source: earlier.get(source, {}) for source in value.names}
    elif value == {} and isinstance(values.get(name), dict):
        pass  # An empty group leaves what lower layers set in it.
    else:
        values[name] = copy.deepcopy(value)
