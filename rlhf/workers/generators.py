"""Gives each episode its own state of the global random generators, `random` and `numpy.random`.

Many environments seed and draw from those, so episodes would take each other's numbers. A worker process seeds them
for each episode. Threads run side by side and cannot, so there the modules' functions look up whose call it is.
"""

import contextlib
import contextvars
import functools
import random
import sys
from collections.abc import Iterator

import numpy as np

_MODULES = {"python": random, "numpy": np.random}
_CLASSES = {"python": random.Random, "numpy": np.random.RandomState}
_ORIGINALS = {
    (kind, name): getattr(module, name)
    for kind, module in _MODULES.items()
    for name in module.__all__
    if hasattr(_CLASSES[kind], name)
}


class EpisodeRng:
    def __init__(self, seed: int) -> None:
        self._seed = seed

    def install(self) -> None:
        """Seeds the process's own. Torch's is included, if the user's code has imported it."""
        random.seed(self._seed)
        np.random.seed(self._seed)
        if torch := sys.modules.get("torch"):
            torch.default_generator.manual_seed(self._seed)

    @functools.cached_property
    def python(self) -> random.Random:
        return random.Random(self._seed)

    @functools.cached_property
    def numpy(self) -> np.random.RandomState:
        return np.random.RandomState(self._seed)

    def context(self) -> contextvars.Context:
        """Code that runs in it draws from these generators, and so do the tasks that it starts."""
        context = contextvars.Context()
        context.run(_current.set, self)
        return context


_current: contextvars.ContextVar[EpisodeRng | None] = contextvars.ContextVar("generators", default=None)
_users: list[object] = []


@contextlib.contextmanager
def rng_by_episode() -> Iterator[None]:
    """Code outside an episode's context goes on using the real global generators."""
    _users.append(None)
    for kind, name in _ORIGINALS:
        setattr(_MODULES[kind], name, functools.partial(_draw, kind, name))
    try:
        yield
    finally:
        _users.pop()
        if not _users:
            for (kind, name), original in _ORIGINALS.items():
                setattr(_MODULES[kind], name, original)


def _draw(kind: str, name: str, /, *args: object, **kwargs: object) -> object:
    generators = _current.get()
    function = getattr(getattr(generators, kind), name) if generators else _ORIGINALS[kind, name]
    return function(*args, **kwargs)
