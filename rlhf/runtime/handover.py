"""Passes what was opened to check a command on to the command itself, so that nothing is read or started twice."""

from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, TypeVar

T = TypeVar("T")


@dataclass
class Handover:
    is_filling: bool = True
    items: dict[Hashable, tuple[Any, Callable[[Any], object] | None]] = field(default_factory=dict)
    """Each with the way to close it."""


_current: ContextVar[Handover | None] = ContextVar("handover", default=None)


@contextmanager
def handing_over() -> Iterator[Handover]:
    """At the end, it closes whatever was not taken."""
    handover = Handover()
    token = _current.set(handover)
    try:
        yield handover
    finally:
        _current.reset(token)
        for item, close in handover.items.values():
            if close:
                close(item)


def handed_over(key: Hashable, make: Callable[[], T], close: Callable[[T], object] | None = None) -> T:
    """What `make` gave while the handover was filling. It is taken once, and is then the taker's to close."""
    handover = _current.get()
    if handover is None:
        return make()
    if handover.is_filling:
        if key not in handover.items:
            handover.items[key] = make(), close
        return handover.items[key][0]
    return handover.items.pop(key)[0] if key in handover.items else make()
