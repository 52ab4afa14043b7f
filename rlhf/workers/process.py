"""The trainer's side of a worker process. Each costs the trainer one socket, and no thread."""

import asyncio
import contextlib
import multiprocessing
import os
import pickle
import select
import signal
import socket
import subprocess
import sys
import threading
import weakref
from collections.abc import Callable, Coroutine, Iterator, Mapping
from contextlib import contextmanager
from multiprocessing import resource_tracker
from typing import Generic, TypeVar, cast

import psutil

from rlhf.errors import UserError
from rlhf.runtime.event_loop import EventLoop
from rlhf.runtime.signals import SIGNALS
from rlhf.runtime.terminal import plain
from rlhf.workers.failure import Failed, Failure
from rlhf.workers.serving import HEADER_BYTES, INTERRUPT, ExitStatus, Load, framed

# With these, a function that uses transformers or accelerate would try to join the trainer's process group.
LAUNCHER_NAMES = ("RANK", "LOCAL_RANK", "GROUP_RANK", "NODE_RANK", "MASTER_ADDR", "MASTER_PORT", "WORLD_SIZE")
LAUNCHER_PREFIXES = (
    *("LOCAL_WORLD_SIZE", "GROUP_WORLD_SIZE", "ROLE_RANK", "ROLE_WORLD_SIZE", "MPI_LOCAL"),
    *("TORCHELASTIC_", "ACCELERATE_", "FSDP_", "PMI_", "OMPI_COMM_", "MV2_COMM_"),
)
# Not multiprocessing's spawn, which would import the user's __main__ again.
START = "import sys; sys.path[:] = sys.argv[2:]; from rlhf.workers import serving; serving.{}(int(sys.argv[1]))"
LEAVING_SECONDS = 2.0
LONGEST_LINE = 2**16
# `read` returns when the pipe closes, which the kernel does however this process ends.
KILL_AT_END_OF_INPUT = 'read line; kill -KILL "$@" 2>/dev/null'


class OutputRelay:
    """Shows what child processes print on standard error, as text that cannot drive the terminal."""

    def __init__(self) -> None:
        source, self.descriptor = os.pipe()
        self._thread = threading.Thread(target=self._copy, args=(source,), name="relay", daemon=True)
        self._thread.start()

    def close(self) -> None:
        os.close(self.descriptor)
        self._thread.join(LEAVING_SECONDS)

    def _copy(self, source: int) -> None:
        with open(source, encoding="utf-8", errors="backslashreplace") as lines:
            while line := lines.readline(LONGEST_LINE):
                with contextlib.suppress(OSError):  # After a hang-up the terminal is gone, and the step must go on.
                    os.write(2, plain(line).encode())


class Process:
    """Answers one request at a time. Closing its socket makes its guard kill it, with all that it started."""

    def __init__(self) -> None:
        self.pid = 0
        self.is_lost = False
        self._socket, self.their_socket = socket.socketpair()
        self._socket.setblocking(False)
        self._exchange: asyncio.Task[object] | None = None
        self._guard: subprocess.Popen[bytes] | None = None
        self._relay: OutputRelay | None = None

    def spawn(self, main: str, defaults: Mapping[str, str]) -> None:
        """Starts an interpreter on one of serving.py's main functions. `defaults` are environment variables."""
        inherited = {
            name: value
            for name, value in os.environ.items()
            if name not in LAUNCHER_NAMES and not name.startswith(LAUNCHER_PREFIXES)
        }
        self._relay = OutputRelay()
        descriptor = self.their_socket.fileno()
        # Children inherit the mask, which covers them until they have set their own handlers.
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, SIGNALS)
        try:
            self._guard = subprocess.Popen(
                [sys.executable, "-u", "-c", START.format(main), str(descriptor), *map(str, sys.path)],
                stdin=subprocess.DEVNULL,
                stdout=self._relay.descriptor,
                stderr=self._relay.descriptor,
                pass_fds=[descriptor],
                env={"PYTHONHASHSEED": "0", **defaults, **inherited},  # A set's order must survive a resume.
                start_new_session=True,
            )
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)

    async def load(self, *request: object) -> object:
        """Waits until it has loaded the user's code, however long that takes. Raises UserError or Failed."""
        self.their_socket.close()
        reply = await self._ask(b"", None)
        if isinstance(reply, int):
            self.pid = reply
            reply = await self._ask(b"".join(map(framed, request)), None)
        if isinstance(reply, UserError):
            raise reply
        if isinstance(reply, Failure):
            raise Failed(reply)
        return reply

    async def ask(self, request: object, timeout: float, grace: float = 0.0) -> object:
        """The reply, or a Failure. With `grace`, a late worker is interrupted, and has that long to reply."""
        try:
            data = framed(request)
        except Exception as error:
            return Failure("pickle", f"has input that cannot be sent to a worker ({error})", blameless=True)
        return await self._ask(data, timeout, grace)

    @property
    def is_idle(self) -> bool:
        """Between requests, there is something to read only if it has died."""
        if self.is_lost:
            return False
        events = select.poll()
        events.register(self._socket, select.POLLIN)
        return not events.poll(0)

    def hand_over(self, other: "Process") -> None:
        """Has this fork server start the other process."""
        socket.send_fds(self._socket, [b"."], [other.their_socket.fileno()])

    def kill(self) -> None:
        self.is_lost = True
        with contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)

    async def stop(self) -> None:
        """An idle worker gets a moment to leave by itself, and to flush the user's files."""
        self.their_socket.close()
        try:
            if self.is_idle and self._exchange and self._exchange.done():
                self._socket.shutdown(socket.SHUT_WR)
                await self._ask(b"", LEAVING_SECONDS)
        finally:
            self.kill()
        if self._exchange:
            await asyncio.wait([self._exchange])
        self._socket.close()
        while self._guard and self._guard.poll() is None:
            await asyncio.sleep(0.005)
        relay, self._relay = self._relay, None
        if relay:
            relay.close()

    async def _ask(self, data: bytes, timeout: float | None, grace: float = 0.0) -> object:
        exchange = self._exchange = asyncio.create_task(self._send_and_receive(data))
        try:
            await asyncio.wait([exchange], timeout=timeout)
            if grace and not exchange.done():
                with contextlib.suppress(ProcessLookupError):
                    os.kill(self.pid, INTERRUPT)
                await asyncio.wait([exchange], timeout=grace)
            return exchange.result() if exchange.done() else Failure.timeout(timeout or 0)
        finally:
            if not exchange.done():
                self.kill()

    async def _send_and_receive(self, data: bytes) -> object:
        if data:
            with contextlib.suppress(OSError):  # Its guard may have left word of why it is gone.
                await asyncio.get_running_loop().sock_sendall(self._socket, data)
        try:
            reply = pickle.loads(await self._read(int.from_bytes(await self._read(HEADER_BYTES))))
        except (EOFError, OSError, pickle.UnpicklingError):  # Its guard has gone too, which takes an outside force.
            self.kill()
            return Failure("lost", "lost its worker process", blameless=True)
        if not isinstance(reply, ExitStatus):
            return reply
        self.kill()
        cause = signal.strsignal(-reply.status) if reply.status < 0 else f"exit status {reply.status}"
        return Failure("crash", f"ended its worker process ({cause})", message="The tool crashed.")

    async def _read(self, size: int) -> bytearray:
        data = bytearray()
        while len(data) < size:
            part = await asyncio.get_running_loop().sock_recv(self._socket, min(size - len(data), 2**18))
            if not part:
                raise EOFError
            data += part
        return data


class ForkServer:
    """Imports the user's code once. Its forks start in milliseconds, and share the memory of that import."""

    def __init__(self, load: Load, is_safe_to_fork: bool = False) -> None:
        self._load = load
        self._is_safe_to_fork = is_safe_to_fork
        self._loads_first = True
        self._server: Process | None = None
        self._lock = asyncio.Lock()

    async def start(self) -> Process:
        """Raises UserError or Failed."""
        async with self._lock:
            while not (self._server and self._server.is_idle):
                await self.stop()
                self._server = Process()
                self._server.spawn("serve_forks", {"OMP_NUM_THREADS": "1"})
                holds_nothing = await self._server.load((self._load, self._loads_first))
                if self._loads_first and not (holds_nothing or self._is_safe_to_fork):
                    self._loads_first = False  # Each worker then opens connections of its own.
                    await self.stop()
            return self._server

    async def fork(self, process: Process) -> None:
        (await self.start()).hand_over(process)
        await process.load()

    async def stop(self) -> None:
        server, self._server = self._server, None
        if server:
            await server.stop()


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


@contextmanager
def children_tied_to(owner: object) -> Iterator[None]:
    """For those that `multiprocessing` starts in this block. `owner` must shut them down when it is collected.

    A request to stop goes to the whole process group. They ignore it, so that the step can finish and be saved.
    If this process is killed they are too, or they would keep their GPU from the run's resume.
    """
    resource_tracker.ensure_running()  # Starting it would unblock the signals.
    earlier = set(multiprocessing.active_children())
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, SIGNALS)  # Children inherit this, whatever handlers they set.
    try:
        yield
        children = [psutil.Process(child.pid) for child in set(multiprocessing.active_children()) - earlier]
        pids = [str(one.pid) for child in children for one in (child, *child.children(recursive=True))]
        command = ["sh", "-c", KILL_AT_END_OF_INPUT, "sh", *pids]
        weakref.finalize(owner, _dismiss, subprocess.Popen(command, stdin=subprocess.PIPE, start_new_session=True))
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)


def _dismiss(guard: subprocess.Popen[bytes]) -> None:
    """Its pids will soon be other processes'."""
    guard.kill()
    guard.communicate()
