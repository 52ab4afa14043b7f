"""Threads for users' code. Nothing waits for them, so code that hangs cannot keep the process alive."""

import asyncio
import concurrent.futures.thread
import contextlib
import contextvars
import ctypes
import functools
import inspect
import random
import threading
from collections.abc import Callable, Coroutine, Iterator, MutableMapping
from concurrent.futures import Future, ThreadPoolExecutor
from types import ModuleType
from typing import TypeVar, cast

import numpy as np

from rlhf.workers.calls import CallBatch, CallTimeout, EpisodeRng, MethodCall
from rlhf.workers.failure import Failure
from rlhf.workers.pool import Worker

T = TypeVar("T")

UNLIMITED = 2**20
"""Threads for `asyncio.to_thread`. The default is a handful, which calls that hang would use up."""

_GENERATOR_CLASSES: dict[ModuleType, type] = {random: random.Random, np.random: np.random.RandomState}
_ORIGINALS = {
    (module, name): getattr(module, name)
    for module, cls in _GENERATOR_CLASSES.items()
    for name in module.__all__
    if hasattr(cls, name)
}
_current_rng: contextvars.ContextVar[EpisodeRng | None] = contextvars.ContextVar("rng", default=None)
_users: list[object] = []


class SharedLoop:
    """The one event loop of users' `async` code, which may share a session or a semaphore among episodes.

    It is not the loop that keeps the time limits, because such code may block.
    """

    def __init__(self) -> None:
        self._start()

    def submit(self, coroutine: Coroutine[object, object, T], context: contextvars.Context) -> Future[T]:
        return context.run(asyncio.run_coroutine_threadsafe, coroutine, self._loop)

    async def replace_if_blocked(self, seconds: float) -> None:
        loop = self._loop
        answer: Future[None] = Future()
        answer.set_running_or_notify_cancel()
        loop.call_soon_threadsafe(answer.set_result, None)
        await asyncio.wait([asyncio.wrap_future(answer)], timeout=seconds)
        if not answer.done() and loop is self._loop:
            self.stop()
            _interrupt(self._thread)
            self._start()

    def stop(self) -> None:
        self._loop.call_soon_threadsafe(self._loop.stop)

    def _start(self) -> None:
        self._loop = asyncio.new_event_loop()
        self._loop.set_default_executor(ThreadPoolExecutor(UNLIMITED))
        self._thread = threading.Thread(target=_run_until_stopped, args=[self._loop], name="environment", daemon=True)
        self._thread.start()


class ThreadWorker(Worker):
    """All plain calls run on the thread that made the object, as a database connection or a browser may demand."""

    def __init__(self, make_target: Callable[[], object], shared_loop: SharedLoop) -> None:
        self._target = make_target()
        self._shared_loop = shared_loop
        self._start_thread()

    async def run(self, batch: CallBatch) -> list[object]:
        return await asyncio.gather(*(self._run(call, batch) for call in batch.calls))

    async def stop(self) -> None:
        self._jobs.shutdown(wait=False)

    async def _run(self, call: MethodCall[object], batch: CallBatch) -> object:
        context = contextvars.Context()  # The tasks that the call starts inherit it.
        context.run(_current_rng.set, batch.rng)
        is_awaited = False
        try:
            async with asyncio.timeout(batch.timeout):
                result = await self._on_thread(functools.partial(context.copy().run, call.start, self._target))
                if not inspect.isawaitable(result):
                    return result
                is_awaited = True
                return await asyncio.wrap_future(self._shared_loop.submit(call.finish(result), context))
        except TimeoutError:
            self.is_sound = False
            if is_awaited:
                await self._shared_loop.replace_if_blocked(batch.timeout)
            return Failure.timeout(batch.timeout)

    async def _on_thread(self, job: Callable[[], T]) -> T:
        jobs = self._jobs
        try:
            return await asyncio.wrap_future(jobs.submit(job))
        except asyncio.CancelledError:
            self.is_sound = False
            if jobs is self._jobs:
                _interrupt(self._thread)
                jobs.shutdown(wait=False)
                self._start_thread()
            raise

    def _start_thread(self) -> None:
        self._jobs = ThreadPoolExecutor(1, "environment")
        self._thread = self._jobs.submit(threading.current_thread).result()


@contextlib.contextmanager
def user_threads() -> Iterator[SharedLoop]:
    """Readies the process for `ThreadWorker`s.

    The functions of `random` and `numpy.random` then look up whose call it is. Code outside an episode goes on using
    the real global generators.
    """
    shared_loop = SharedLoop()
    _users.append(shared_loop)
    for module, name in _ORIGINALS:
        setattr(module, name, functools.partial(_draw, module, name))
    try:
        yield shared_loop
    finally:
        shared_loop.stop()
        _do_not_wait_for_executors()
        _users.remove(shared_loop)
        if not _users:
            for (module, name), original in _ORIGINALS.items():
                setattr(module, name, original)


def _draw(module: ModuleType, name: str, /, *args: object, **kwargs: object) -> object:
    rng = _current_rng.get()
    function = getattr(rng.generators[module], name) if rng else _ORIGINALS[module, name]
    return function(*args, **kwargs)


def _do_not_wait_for_executors() -> None:
    """A tool may hang in a worker's executor, or in that of `asyncio.to_thread`. Python would join them at exit.

    They are known by being daemons, which a thread inherits from the one that started it.
    """
    joined_at_exit = cast(MutableMapping[threading.Thread, object], concurrent.futures.thread._threads_queues)
    for thread in list(joined_at_exit):
        if thread.daemon:
            joined_at_exit.pop(thread, None)


def _interrupt(thread: threading.Thread) -> None:
    """At its next line of Python. An endless loop would slow all that follows."""
    if thread.is_alive():
        ctypes.pythonapi.PyThreadState_SetAsyncExc(ctypes.c_ulong(thread.ident or 0), ctypes.py_object(CallTimeout))


def _run_until_stopped(loop: asyncio.AbstractEventLoop) -> None:
    while True:
        try:
            loop.run_forever()
            break
        except CallTimeout:
            break
        except (SystemExit, KeyboardInterrupt):  # From any task, these two end `run_forever`.
            continue
    with contextlib.suppress(CallTimeout, RuntimeError):  # An interruption or a stop may come only now.
        for task in (tasks := asyncio.all_tasks(loop)):
            task.cancel()
        if tasks:
            loop.run_until_complete(asyncio.wait(tasks))
        loop.close()
