"""A call of a method of the user's, and how a worker process runs it. Workers import this, so it has no torch."""

import asyncio
import contextlib
import functools
import inspect
import os
import random
import signal
import sys
import threading
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, field
from types import ModuleType
from typing import Any, Generic, TextIO, TypeVar

import numpy as np

from rlhf.types import Row
from rlhf.workers.failure import Failure
from rlhf.workers.guard import adopt_orphans, children
from rlhf.workers.serving import INTERRUPT

T = TypeVar("T", covariant=True)

WAITING_MODULES = ("threading", "selectors", "concurrent.futures.thread")
"""A thread that stands in one of these is idle, as a pool's or an event loop's is between jobs."""


class CallTimeout(KeyboardInterrupt):
    """Raised inside a call that is past its time limit. `except Exception` lets it through, and so does asyncio."""


@dataclass(frozen=True, eq=False)
class EpisodeRng:
    """An episode's own state of `random` and `numpy.random`, which many environments seed and draw from."""

    seed: int

    def install(self) -> None:
        """Seeds the process's generators. Torch's is included, if the user's code has imported it."""
        random.seed(self.seed)
        np.random.seed(self.seed)
        if torch := sys.modules.get("torch"):
            torch.default_generator.manual_seed(self.seed)

    @functools.cached_property
    def generators(self) -> dict[ModuleType, object]:
        """For threads, which run side by side and so cannot seed the process's."""
        return {random: random.Random(self.seed), np.random: np.random.RandomState(self.seed)}


def _as_it_is(result: Any) -> Any:
    return result


@dataclass(frozen=True)
class MethodCall(Generic[T]):
    method: str
    args: tuple[object, ...] = ()
    kwargs: Row = field(default_factory=dict)
    read: Callable[[Any], T] = _as_it_is
    """Turns the result into plain values. It runs under the time limit too, since even `str` is users' code."""

    def start(self, target: object) -> T | Failure | Awaitable[object]:
        """The result, or else what `finish` has to await."""
        try:
            result = getattr(target, self.method)(*self.args, **self.kwargs)
            return result if inspect.isawaitable(result) else self.read(result)
        except CallTimeout:
            raise
        except BaseException as error:
            return Failure.of(error)

    async def finish(self, awaitable: Awaitable[object]) -> T | Failure:
        try:
            return self.read(await awaitable)
        except CallTimeout:
            raise
        except BaseException as error:
            return Failure.of(error)


@dataclass(frozen=True)
class CallBatch:
    calls: Sequence[MethodCall[object]]
    """The `async` ones among them run together."""
    rng: EpisodeRng | None
    """None goes on with that of the batch before."""
    timeout: float
    sets_up: bool = False
    """What the calls do to the process is meant to last, as a constructor's work is."""


class CallRunner:
    """Answers a pool's requests in a worker process, on its main thread."""

    def __init__(self, load: Callable[[], Callable[[], object]]) -> None:
        """`load` imports the user's code, and gives the function that makes the object to call."""
        EpisodeRng(0).install()  # What the import draws is then the same in every process, and after a resume.
        self._target = load()()
        self._clean: _ProcessState | None = None
        self._loop: asyncio.AbstractEventLoop | None = None
        self._is_in_call = self._is_late = False

    def __call__(self, batch: CallBatch | None) -> list[object] | bool:
        """None asks it to clear an episode's traces, and to say whether it could."""
        if self._clean is None:
            adopt_orphans()
            self._clean = _ProcessState.now()
        if batch is None:
            return self._clean.restore()
        if batch.rng:
            batch.rng.install()
        results = self._run(batch)
        if batch.sets_up:
            self._clean = _ProcessState.now()
        return results

    def _run(self, batch: CallBatch) -> list[object]:
        results: list[object] = [Failure.timeout(batch.timeout)] * len(batch.calls)
        tasks = []

        def keep(index: int, result: object) -> None:
            if not self._is_late:  # It may have caught the interruption, and gone on.
                results[index] = result

        async def finish(index: int, awaitable: Awaitable[object]) -> None:
            keep(index, await batch.calls[index].finish(awaitable))

        signal.signal(INTERRUPT, self._interrupt)
        with contextlib.suppress(CallTimeout):
            self._is_late, self._is_in_call = False, True
            for index, call in enumerate(batch.calls):
                result = call.start(self._target)
                if inspect.isawaitable(result):
                    self._loop = self._loop or asyncio.new_event_loop()
                    tasks.append(self._loop.create_task(finish(index, result)))
                else:
                    keep(index, result)
            if self._loop and tasks:
                self._loop.run_until_complete(asyncio.wait(tasks))
            self._is_in_call = False
        if self._loop and tasks and self._is_late:
            for task in tasks:
                task.cancel()
            self._loop.run_until_complete(asyncio.gather(*tasks, return_exceptions=True))
        return results

    def _interrupt(self, *_: object) -> None:
        if self._is_in_call:
            self._is_late, self._is_in_call = True, False
            raise CallTimeout


@dataclass(frozen=True)
class _ProcessState:
    """What one episode can change in a process, and the next must not find there."""

    directory: str | None
    variables: dict[bytes, bytes]
    streams: tuple[TextIO, TextIO]
    processes: set[int]
    threads: set[threading.Thread]

    @classmethod
    def now(cls) -> "_ProcessState":
        try:
            directory = os.getcwd()
        except OSError:  # It has been removed.
            directory = None
        return cls(directory, dict(os.environb), (sys.stdout, sys.stderr), children(), set(threading.enumerate()))

    def restore(self) -> bool:
        """False if the process has to end. Whoever started a subprocess may still count on it."""
        signal.setitimer(signal.ITIMER_REAL, 0)  # An alarm that was left set would go off in another episode.
        if any(map(_is_at_work, set(threading.enumerate()) - self.threads)):
            return False
        if children() != self.processes or not (self.directory and os.path.isdir(self.directory)):
            return False
        os.chdir(self.directory)
        if os.environb != self.variables:
            os.environb.clear()
            os.environb.update(self.variables)
        sys.stdout, sys.stderr = self.streams
        return not getattr(sys.stdout, "closed", False)


def _is_at_work(thread: threading.Thread) -> bool:
    """As one is that a tool has given up on after a time limit of its own."""
    frame = sys._current_frames().get(thread.ident or 0)
    is_idle = frame is None or frame.f_globals.get("__name__") in WAITING_MODULES
    return isinstance(thread, threading.Timer) or not is_idle
