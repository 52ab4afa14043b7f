"""One worker process for a function that keeps its state. It starts on first use, and again after it has been lost."""

import threading
from collections.abc import Callable, Coroutine
from typing import Generic, TypeVar, cast

from rlhf.errors import UserError
from rlhf.runtime.event_loop import EventLoop
from rlhf.workers.failure import Failed, Failure
from rlhf.workers.process import Process

T = TypeVar("T")
Request = TypeVar("Request")
Reply = TypeVar("Reply")


class FunctionWorker(Generic[Request, Reply]):
    """`load()` runs once in each new process, and gives the function that answers requests there."""

    def __init__(self, key: str, load: Callable[[], Callable[[Request], Reply]], timeout: float) -> None:
        self._key = key
        self._load = load
        self._timeout = timeout
        self._process: Process | None = None
        self._loop: EventLoop | None = None
        self._is_closed = False
        self._lock = threading.Lock()

    def start(self) -> None:
        self._run(self._started)

    def ask(self, request: Request) -> Reply | Failure:
        """The answer, or a Failure. One thread asks at a time."""

        async def ask() -> object:
            return await (await self._started()).ask(request, self._timeout)

        return cast("Reply | Failure", self._run(ask))

    def interrupt(self) -> None:
        """Makes a question in flight on another thread end now, and refuses further ones."""
        with self._lock:
            self._is_closed = True
        if self._loop:
            self._loop.cancel_all()

    def close(self) -> None:
        self.interrupt()
        loop, self._loop = self._loop, None
        if loop:
            if self._process:
                loop.submit(self._process.stop()).result()
            loop.close()

    def _run(self, work: Callable[[], Coroutine[object, object, T]]) -> T:
        with self._lock:
            if self._is_closed:
                raise RuntimeError(f"The worker of {self._key} is closed.")
            self._loop = self._loop or EventLoop(self._key)
            result = self._loop.submit(work())
        return result.result()

    async def _started(self) -> Process:
        if self._process and self._process.is_idle:
            return self._process
        if self._process:
            await self._process.stop()
        self._process = Process()
        self._process.spawn("serve", {})
        try:
            await self._process.load(self._load)
        except Failed as failed:
            self._process.kill()
            raise UserError(f"{self._key} {failed.failure.summary} while it was loading.") from None
        except UserError:
            self._process.kill()
            raise
        return self._process
