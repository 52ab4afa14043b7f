"""A bounded pool of workers. Each serves one episode at a time, so a fault in it costs no other."""

import asyncio
import contextlib
import os
import resource
import sys
import time
from collections import Counter
from collections.abc import AsyncIterator, Callable, Sequence
from typing import TypeVar, cast

from rlhf.workers.calls import CallBatch, EpisodeRng, MethodCall, as_it_is
from rlhf.workers.failure import Failed, Failure
from rlhf.workers.hosts import Worker

T = TypeVar("T")

MOST_WORKERS = 256
STARTUP_SECONDS = 120.0
"""The least time that a constructor or a server gets. `env.timeout` is meant for calls, which are often far quicker."""
CLOSING_SECONDS = 5.0
COMPUTING_AT_ONCE = 2 * (len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1)
"""More calls would only slow each other down, until they all ran past their time limit."""
COMPUTING_SHARE = 0.1
"""Of its time limit, after which a call is not counted among those. It may never end."""
POLL_SECONDS = 0.005


class ConcurrencyLimit:
    """Keeps to a limit on the calls that run at once."""

    def __init__(self, most: int | None) -> None:
        self._free = asyncio.Semaphore(most or sys.maxsize)
        self._queue = asyncio.Lock()

    @contextlib.asynccontextmanager
    async def holding(self, count: int) -> AsyncIterator[None]:
        async with contextlib.AsyncExitStack() as held:
            async with self._queue:  # Or two could each hold half of what they need.
                for _ in range(count):
                    await held.enter_async_context(self._free)
            yield


def within_file_limit(count: int, files_each: int) -> int:
    """As many of them as take at most a third of the files that this process may open."""
    files = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    return count if files == resource.RLIM_INFINITY else max(min(count, files // 3 // files_each), 1)


class WorkerPool:
    """Starts workers as they are needed, and uses them again. Their objects have a `close` method."""

    def __init__(self, new_host: Callable[[], Worker], most: int, memory: float, slots: ConcurrencyLimit) -> None:
        """Fewer than `most` run if they would take more than `memory` bytes. Each call holds one of the `slots`."""
        self._new_host = new_host
        self._most, self._memory = most, memory
        self._slots = slots
        self._hosts: set[Worker] = set()
        self._free: list[Worker] = []
        self._requests: Counter[Worker] = Counter()
        self._sizes: dict[Worker, int] = {}
        self._queue = asyncio.Lock()
        self._has_changed = asyncio.Event()
        self._cores = asyncio.Semaphore(COMPUTING_AT_ONCE)

    async def take(self) -> Worker:
        """In the order of asking, so that a group's episodes are played together."""
        async with self._queue:
            while True:
                async with self._cores:  # Until there is one, a new worker would be of no use.
                    pass
                while self._free:
                    host = self._free.pop()
                    if not host.is_lost:
                        return host
                    await self.discard(host)
                if len(self._hosts) < self._limit:
                    host = self._new_host()
                    self._hosts.add(host)
                    return host
                self._has_changed.clear()
                await self._has_changed.wait()

    async def run(self, host: Worker, request: CallBatch) -> list[object]:
        async with self._slots.holding(len(request.calls)):
            async with self._cores:
                try:
                    await host.start()
                except Failed as failed:
                    return [failed.failure] * len(request.calls)
                running = asyncio.create_task(host.run(request))
                try:
                    await _while_computing(host, running, COMPUTING_SHARE * request.timeout)
                except asyncio.CancelledError:
                    running.cancel()
                    raise
            results = await running
        self._requests[host] += 1
        if self._requests[host].bit_count() == 1:  # Ever more seldom, since measuring takes a millisecond.
            self._sizes[host] = host.memory
        return results

    async def give_back(self, host: Worker) -> None:
        if host.is_sound and len(self._hosts) <= self._limit and await host.clear_traces():
            self._free.append(host)
            self._has_changed.set()
        else:
            await self.discard(host)

    async def discard(self, host: Worker) -> None:
        if self._requests[host] and not host.is_lost:
            await host.run(CallBatch([MethodCall("close", as_it_is)], EpisodeRng(0), CLOSING_SECONDS))
        await host.stop()
        self._hosts.discard(host)
        self._requests.pop(host, None)
        self._sizes.pop(host, None)
        self._has_changed.set()

    async def close(self) -> None:
        await asyncio.gather(*map(self.discard, list(self._hosts)))

    @property
    def _limit(self) -> float:
        total = sum(self._sizes.values())
        return min(self._most, max(self._memory * len(self._sizes) / total, 1)) if total else self._most


class Lease:
    """An episode's use of a pool. It keeps a worker process from its first call to its end, and a thread if need be."""

    def __init__(self, pool: WorkerPool, seed: int, timeout: float) -> None:
        self.is_lost = False
        """Whether what `set_up` made is gone."""
        self._pool = pool
        self._timeout = timeout
        self._generators = EpisodeRng(seed)
        self._host: Worker | None = None
        self._is_set_up = False

    async def set_up(self, call: MethodCall[T]) -> T:
        """The worker stays until `end`. What the call draws is the same in every worker. Raises Failed."""
        self._is_set_up = True
        request = CallBatch([call], EpisodeRng(0), max(self._timeout, STARTUP_SECONDS), sets_up=True)
        return _or_raise((await self._run(request))[0])

    async def call(self, call: MethodCall[T]) -> T:
        """Raises Failed."""
        return _or_raise((await self.run([call]))[0])

    async def run(self, calls: Sequence[MethodCall[T]]) -> list[T | Failure]:
        return await self._run(CallBatch(calls, self._generators, self._timeout))

    async def end(self, is_reusable: bool = True) -> None:
        host, self._host = self._host, None
        if host:
            await (self._pool.give_back(host) if is_reusable else self._pool.discard(host))

    async def _run(self, request: CallBatch) -> list[T | Failure]:
        host = self._host = self._host or await self._pool.take()
        results = await self._pool.run(host, request)
        if self._is_set_up:
            self.is_lost = not host.is_sound and host.is_lost
        elif not (host.is_sound and host.has_own_state):
            await self.end()
        return cast(list[T | Failure], results)


async def _while_computing(host: Worker, running: asyncio.Task[list[object]], seconds: float) -> None:
    until = time.monotonic() + seconds
    await asyncio.wait([running], timeout=POLL_SECONDS)
    while not running.done() and host.is_computing and time.monotonic() < until:
        await asyncio.wait([running], timeout=POLL_SECONDS)


def _or_raise(result: T | Failure) -> T:
    if isinstance(result, Failure):
        raise Failed(result)
    return result
