"""The trainer's side of its child processes. A worker costs the trainer one socket, and no thread."""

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
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from multiprocessing import resource_tracker
from typing import Any

import psutil

from rlhf.config.secrets import plain
from rlhf.errors import UserError
from rlhf.runtime.event_loop import EventLoop
from rlhf.runtime.signals import SIGNALS
from rlhf.workers.failure import Failure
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

    def spawn(self, main: str, environment: Mapping[str, str]) -> None:
        """Starts an interpreter on one of serving.py's main functions."""
        inherited = {
            name: value
            for name, value in environment.items()
            if name not in LAUNCHER_NAMES and not name.startswith(LAUNCHER_PREFIXES)
        }
        self._relay = OutputRelay()
        descriptor = self.their_socket.fileno()
        with _signals_blocked():  # This covers it until it has set its own handlers.
            self._guard = subprocess.Popen(
                [sys.executable, "-u", "-c", START.format(main), str(descriptor), *map(str, sys.path)],
                stdin=subprocess.DEVNULL,
                stdout=self._relay.descriptor,
                stderr=self._relay.descriptor,
                pass_fds=[descriptor],
                env={"PYTHONHASHSEED": "0", **inherited},  # A set's order must survive a resume.
                start_new_session=True,
            )

    async def load(self, key: str = "It", request: object = None) -> object:
        """Waits until it has loaded the user's code, however long that takes. Raises UserError."""
        self.their_socket.close()
        reply = await self._ask(b"", None)
        if isinstance(reply, int):
            self.pid = reply
            reply = await self._ask(framed(request) if request else b"", None)
        if isinstance(reply, UserError | Failure):
            self.kill()
            raise reply if isinstance(reply, UserError) else UserError(f"{key} {reply} while it was loading.")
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
            if exchange.cancelled() or not exchange.done():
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

    def __init__(self, key: str, load: Load, is_safe_to_fork: bool) -> None:
        self._key = key
        self._load = load
        self._is_safe_to_fork = is_safe_to_fork
        self._loads_first = True
        self._server: Process | None = None
        self._lock = asyncio.Lock()

    async def start(self) -> Process:
        """Raises UserError."""
        async with self._lock:
            while not (self._server and self._server.is_idle):
                await self.stop()
                self._server = Process()
                self._server.spawn("serve_forks", {"OMP_NUM_THREADS": "1", **os.environ})
                holds_nothing = await self._server.load(self._key, (self._load, self._loads_first))
                if self._loads_first and not (holds_nothing or self._is_safe_to_fork):
                    self._loads_first = False  # Each worker then opens connections of its own.
                    await self.stop()
            return self._server

    async def stop(self) -> None:
        server, self._server = self._server, None
        if server:
            await server.stop()


class FunctionWorker:
    """One process for a function that keeps its state. It starts on first use, and again after it has been lost."""

    def __init__(self, key: str, load: Load, timeout: float) -> None:
        """`load()` runs once in each new process, and gives the function that answers requests there."""
        self.background = ThreadPoolExecutor(1, thread_name_prefix=key)
        """For the jobs that ask it, since only one thread may do so at a time."""
        self._key = key
        self._load = load
        self._timeout = timeout
        self._environment = dict(os.environ)  # An agent on threads later redirects this process's OpenAI clients.
        self._process: Process | None = None
        self._loop = EventLoop(key)
        self._is_closed = False
        self._lock = threading.Lock()

    def ask(self, request: object) -> Any:
        """The answer, or a Failure. Raises UserError if the function cannot be loaded."""
        with self._lock:
            if self._is_closed:
                raise RuntimeError(f"The worker of {self._key} is closed.")
            answer = self._loop.submit(self._ask(request))
        return answer.result()

    def close(self) -> None:
        """Also ends a request that is in flight."""
        with self._lock:
            self._is_closed = True
        self._loop.cancel_all()
        self.background.shutdown(cancel_futures=True)
        if self._process:
            self._loop.submit(self._process.stop()).result()
        self._loop.close()

    async def _ask(self, request: object) -> object:
        if not (self._process and self._process.is_idle):
            if self._process:
                await self._process.stop()
            self._process = Process()
            self._process.spawn("serve", self._environment)
            await self._process.load(self._key, self._load)
        return await self._process.ask(request, self._timeout)


@contextlib.contextmanager
def children_tied_to(owner: object) -> Iterator[None]:
    """Guards the processes that a library starts in this block, through `multiprocessing`.

    `owner` must shut them down when it is collected.
    A request to stop goes to the whole process group. They ignore it, so that the step can finish and be saved.
    If this process is killed they are too, or they would keep their GPU from the run's resume.
    """
    resource_tracker.ensure_running()  # Starting it would unblock the signals.
    earlier = set(multiprocessing.active_children())
    with _signals_blocked():
        yield
        children = [psutil.Process(child.pid) for child in set(multiprocessing.active_children()) - earlier]
        pids = [str(one.pid) for child in children for one in (child, *child.children(recursive=True))]
        command = ["sh", "-c", KILL_AT_END_OF_INPUT, "sh", *pids]
        weakref.finalize(owner, _dismiss, subprocess.Popen(command, stdin=subprocess.PIPE, start_new_session=True))


@contextlib.contextmanager
def _signals_blocked() -> Iterator[None]:
    """A child that starts in this block inherits the mask, whatever handlers it sets."""
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, SIGNALS)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)


def _dismiss(guard: subprocess.Popen[bytes]) -> None:
    """Its pids will soon be other processes'."""
    guard.kill()
    guard.communicate()
