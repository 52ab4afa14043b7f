"""A worker process's own side: it loads the user's code, and then answers requests or forks workers that do."""

import atexit
import contextlib
import gc
import io
import os
import pickle
import signal
import socket
import sys
import threading
from collections.abc import Callable
from dataclasses import dataclass
from types import FrameType
from typing import Any, NoReturn

import psutil

from rlhf.errors import UserError
from rlhf.runtime.signals import SIGNALS
from rlhf.workers.failure import Failure
from rlhf.workers.guard import children, guard

Answer = Callable[[Any], object]
Load = Callable[[], Answer]

HEADER_BYTES = 8
INTERRUPT = signal.SIGUSR2
"""The trainer sends it when a call is past its time limit."""


@dataclass(frozen=True)
class ExitStatus:
    """The guard's last message."""

    status: int


def framed(message: object) -> bytes:
    data = pickle.dumps(message)
    return len(data).to_bytes(HEADER_BYTES) + data


def serve(descriptor: int) -> None:
    """The main function of a worker that stands alone."""
    connection = _begin(descriptor)
    with contextlib.suppress(EOFError, OSError):
        _answer_requests(connection, pickle.loads(_receive(connection)))


def serve_forks(descriptor: int) -> None:
    """The main function of a fork server. Each socket that it is sent gets a worker."""
    connection = _begin(descriptor)
    with contextlib.suppress(EOFError, OSError):
        load, loads_first = pickle.loads(_receive(connection))
        held = _held()
        answer = _loaded(connection, load) if loads_first else None
        connection.sendall(framed(_held() <= held))

        gc.freeze()  # A collection would otherwise copy the shared pages into every worker.
        signal.pthread_sigmask(signal.SIG_BLOCK, SIGNALS)
        signal.signal(signal.SIGCHLD, signal.SIG_IGN)
        while descriptors := socket.recv_fds(connection, 1, 1)[1]:
            with contextlib.suppress(OSError):  # The trainer sees the socket close.
                if not os.fork():
                    _be_forked_worker(descriptors[0], load if answer is None else lambda: answer)
            os.close(descriptors[0])


def _begin(descriptor: int) -> socket.socket:
    connection = socket.socket(fileno=descriptor)
    connection.set_inheritable(False)
    guard(descriptor, report=lambda status: connection.sendall(framed(ExitStatus(status))))
    os.setpgid(0, 0)
    os.register_at_fork(after_in_child=connection.close)
    _ignore_trainer_signals()
    sys.argv = [""]
    raw = io.FileIO(2, "w", closefd=False)  # The trainer shows both streams on its standard error.
    sys.stdout = sys.stderr = io.TextIOWrapper(raw, "utf-8", "backslashreplace", write_through=True)
    connection.sendall(framed(os.getpid()))
    return connection


def _be_forked_worker(descriptor: int, load: Load) -> NoReturn:
    """It leaves without Python's own clean-up, which would remove what the import made for all workers."""
    try:
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        atexit._clear()
        if "torch" in sys.modules:  # Its threads did not survive the fork.
            sys.modules["torch"].set_num_threads(1)
        with contextlib.suppress(EOFError, OSError):
            _answer_requests(_begin(descriptor), load)
        gc.collect()
        atexit._run_exitfuncs()
        for made in gc.get_objects():
            if issubclass(type(made), io.IOBase):
                with contextlib.suppress(Exception):
                    made.flush()
    finally:
        os._exit(0)


def _answer_requests(connection: socket.socket, load: Load) -> None:
    answer = _loaded(connection, load)
    connection.sendall(framed(None))
    while True:
        request = _receive(connection)
        try:
            reply = framed(answer(pickle.loads(request)))
        except BaseException as error:
            reply = framed(Failure.of(error))
        connection.sendall(reply)


def _loaded(connection: socket.socket, load: Load) -> Answer:
    try:
        return load()
    except Exception as error:
        connection.sendall(framed(error if isinstance(error, UserError) else Failure.of(error)))
        raise EOFError from None


def _receive(connection: socket.socket) -> bytes:
    with connection.makefile("rb") as stream:  # It cannot read ahead, since the trainer waits for each reply.
        size = int.from_bytes(stream.read(HEADER_BYTES))
        data = stream.read(size)
    if not data or len(data) < size:
        raise EOFError
    return data


def _held() -> set[object]:
    """What a fork would lose, or would have to share: threads, processes, open files and connections."""
    threads = [thread for thread in threading.enumerate() if not type(thread).__module__.startswith("tqdm")]
    return {*threads, *children(), ("files", psutil.Process().num_fds())}


def _ignore_trainer_signals() -> None:
    """The trainer answers these by finishing its step and saving, for which it needs its workers."""

    def handle_with(handler: Callable[[int, FrameType | None], None] | signal.Handlers) -> None:
        for number in SIGNALS:
            signal.signal(number, handler)
            signal.siginterrupt(number, False)

    # An idle handler and not SIG_IGN, which the function's own children would inherit, so that it could not end them.
    handle_with(lambda *_: None)
    os.register_at_fork(after_in_child=lambda: handle_with(signal.SIG_DFL))
    signal.pthread_sigmask(signal.SIG_UNBLOCK, SIGNALS)
