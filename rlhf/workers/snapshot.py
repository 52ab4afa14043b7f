"""A copy of an environment's instance, on its way from the worker that played it to one that runs a reward."""

import io
import pickle
import threading
from dataclasses import dataclass
from typing import Any, NoReturn

import cloudpickle

from rlhf.workers.failure import Failed, Failure
from rlhf.workers.user_code import load_object

_NEW_LOCK = {type(threading.Lock()): threading.Lock, type(threading.RLock()): threading.RLock}


@dataclass(frozen=True)
class Snapshot:
    """The trainer only passes it on, and so never imports the user's file."""

    data: bytes
    path: str | None
    """The `env.path` that its classes come from."""

    @classmethod
    def of(cls, instance: object, path: str | None) -> "Snapshot":
        return cls(_dumps(instance) or _dumps(_copyable_part(instance)), path)

    def load(self) -> object:
        if self.path:
            load_object(self.path, "env.path")
        return pickle.loads(self.data)


class Uncopyable:
    """Stands in for what cannot be copied, such as a connection. Any use of it fails, and is no completion's fault."""

    def __init__(self, name: str) -> None:
        self._name = name

    def __reduce__(self) -> tuple[type, tuple[str]]:
        return Uncopyable, (self._name,)

    def _refuse(self, *_: object) -> NoReturn:
        summary = (
            f"used {self._name}, which cannot be copied out of the environment's worker. "
            "Use it in the class's own get_reward, or set env.isolate=false"
        )
        raise Failed(Failure("missing", summary, blameless=True))

    __getattr__ = __getitem__ = __call__ = __bool__ = __len__ = __iter__ = __enter__ = __exit__ = _refuse
    __eq__ = __str__ = _refuse


class _Pickler(cloudpickle.Pickler):
    def reducer_override(self, value: object) -> Any:
        if type(value) in _NEW_LOCK:
            return _NEW_LOCK[type(value)], ()
        return super().reducer_override(value)


def _dumps(value: object) -> bytes:
    """Empty if it cannot be pickled."""
    buffer = io.BytesIO()
    try:
        _Pickler(buffer).dump(value)
    except Exception:
        return b""
    return buffer.getvalue()


def _copyable_part(instance: object) -> object:
    cls = type(instance)
    if not hasattr(instance, "__dict__"):
        return Uncopyable(cls.__name__)
    part = object.__new__(cls)
    for name, value in vars(instance).items():
        vars(part)[name] = value if _dumps(value) else Uncopyable(f"{cls.__name__}.{name}")
    return part if _dumps(part) else Uncopyable(cls.__name__)
