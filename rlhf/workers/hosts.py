"""Where one of the user's objects lives and is called: in a worker process, or on a thread of the trainer's."""

import asyncio
import contextlib
import functools
import inspect
from collections.abc import Callable
from dataclasses import replace
from typing import Protocol, TypeVar, cast

import psutil

from rlhf.errors import UserError
from rlhf.workers.calls import CallBatch, EpisodeRng, MethodCall
from rlhf.workers.failure import Failed, Failure
from rlhf.workers.process import ForkServer, Process
from rlhf.workers.thread import DaemonThread, SharedLoop

T = TypeVar("T")

GRACE_SECONDS = 1.0
"""For an interrupted call to end, before its worker is killed."""
CLEARING_SECONDS = 10.0


class Worker(Protocol):
    is_sound: bool
    """False once a call was given up, which may have left the object in any state."""
    has_own_state: bool
    """Whether its globals, working directory and subprocesses are its own, so that an episode has to stay with it."""

    @property
    def is_lost(self) -> bool:
        """Whether the object is gone, and its state with it."""

    @property
    def is_computing(self) -> bool:
        """Whether a call keeps a core of its own busy just now."""

    @property
    def memory(self) -> int:
        """The bytes that ending it would free."""

    async def start(self) -> None:
        """Does nothing the second time. Raises Failed."""

    async def run(self, request: CallBatch) -> list[object]:
        """Each call's result or Failure, soon after the time limit at the latest."""

    async def clear_traces(self) -> bool:
        """Undoes what an episode did to the process. Returns whether it is then fit for another."""

    async def stop(self) -> None: ...


class ProcessWorker:
    has_own_state = True

    def __init__(self, server: ForkServer) -> None:
        self.is_sound = True
        self._generators: EpisodeRng | None = None
        self._server = server
        self._process: Process | None = None

    @property
    def is_lost(self) -> bool:
        return self._process is not None and not self._process.is_idle

    @property
    def is_computing(self) -> bool:
        with contextlib.suppress(psutil.Error):
            return self._facts.status() in (psutil.STATUS_RUNNING, psutil.STATUS_DISK_SLEEP)
        return False

    @property
    def memory(self) -> int:
        with contextlib.suppress(psutil.Error):
            return self._facts.memory_full_info().uss
        return 0

    async def start(self) -> None:
        if self._process:
            return
        try:
            self._process = Process()
            await self._server.fork(self._process)
        except (OSError, UserError, Failed) as error:
            self.is_sound = False
            raise Failed(Failure("start", f"got no worker process: {error}", blameless=True)) from None

    async def run(self, request: CallBatch) -> list[object]:
        assert self._process
        if request.generators is self._generators:
            request = replace(request, generators=None)
        self._generators = request.generators or self._generators
        reply = cast(list[object] | Failure, await self._process.ask(request, request.timeout, GRACE_SECONDS))
        if isinstance(reply, Failure):
            self.is_sound = False
            return [reply] * len(request.calls)
        self.is_sound &= not any(isinstance(result, Failure) and result.kind == "timeout" for result in reply)
        return reply

    async def clear_traces(self) -> bool:
        return self._process is not None and await self._process.ask(None, CLEARING_SECONDS) is True

    async def stop(self) -> None:
        if self._process:
            await self._process.stop()

    @functools.cached_property
    def _facts(self) -> psutil.Process:
        assert self._process
        return psutil.Process(self._process.pid)


class ThreadWorker:
    """All plain calls run on the thread that made the object, as a database connection or a browser may demand."""

    has_own_state = is_lost = is_computing = False
    memory = 0

    def __init__(self, make_target: Callable[[], object], shared_loop: SharedLoop) -> None:
        self.is_sound = True
        self._target = make_target()
        self._shared_loop = shared_loop
        self._thread = DaemonThread()

    async def start(self) -> None:
        pass

    async def run(self, request: CallBatch) -> list[object]:
        assert request.generators
        return await asyncio.gather(*(self._run(call, request.generators, request.timeout) for call in request.calls))

    async def clear_traces(self) -> bool:
        return True

    async def stop(self) -> None:
        self._thread.stop()

    async def _run(self, call: MethodCall[object], generators: EpisodeRng, timeout: float) -> object:
        is_awaited = False
        try:
            async with asyncio.timeout(timeout):
                result = await self._on_thread(functools.partial(call.start, self._target), generators)
                if not inspect.isawaitable(result):
                    return result
                is_awaited = True
                return await asyncio.wrap_future(self._shared_loop.submit(call.finish(result), generators.context()))
        except TimeoutError:
            self.is_sound = False
            if is_awaited:
                await self._shared_loop.replace_if_blocked(timeout)
            return Failure.timeout(timeout)

    async def _on_thread(self, job: Callable[[], T], generators: EpisodeRng) -> T:
        thread = self._thread
        try:
            return await asyncio.wrap_future(thread.submit(functools.partial(generators.context().run, job)))
        except asyncio.CancelledError:
            self.is_sound = False
            if thread is self._thread:
                thread.abandon()
                self._thread = DaemonThread()
            raise
