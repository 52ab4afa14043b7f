"""Turns a request to stop into a flag, so that the step in progress can finish and be saved."""

import os
import signal
import threading
import time
from collections.abc import Callable
from types import FrameType
from typing import Self

Handler = Callable[[int, FrameType | None], object] | int | None

SIGNALS = (signal.SIGTERM, signal.SIGUSR1, signal.SIGINT, signal.SIGHUP)
_LAUNCHER = os.getppid() if "TORCHELASTIC_RUN_ID" in os.environ else None

_active: list["StopRequest"] = []


def signal_has_come() -> bool:
    """For code that would otherwise wait long, such as for a server that is down."""
    return any(request.signal for request in _active)


def pass_on(reason: str) -> None:
    """Takes another process's reason to stop as this one's own."""
    for request in _active:
        request.signal = request.signal or reason


class StopRequest:
    def __init__(self, deadline: float | None = None) -> None:
        """`deadline` is on the clock of `time.monotonic`."""
        self.deadline = deadline
        self.signal: str | None = None
        self._previous: dict[int, Handler] = {}

    @property
    def reason(self) -> str | None:
        if self.signal:
            return self.signal
        # torchrun's workers have sessions of their own, and would go on for days after it was killed.
        if _LAUNCHER not in (None, os.getppid()):
            return "the launcher's exit"
        if self.deadline is not None and time.monotonic() >= self.deadline:
            return "train.max_time"
        return None

    def __enter__(self) -> Self:
        _active.append(self)
        if threading.current_thread() is not threading.main_thread():
            return self
        for number in SIGNALS:
            is_under_nohup = number == signal.SIGHUP and signal.getsignal(number) == signal.SIG_IGN
            if not is_under_nohup:
                self._previous[number] = signal.signal(number, self._handle)
        return self

    def __exit__(self, *_: object) -> None:
        _active.remove(self)
        for number, handler in self._previous.items():
            signal.signal(number, handler or signal.SIG_DFL)

    def _handle(self, number: int, _: object) -> None:
        if number == signal.SIGINT and self.signal == "SIGINT":
            raise KeyboardInterrupt
        self.signal = signal.Signals(number).name
        # Not through logging, whose lock the interrupted code may hold.
        again = " Press Ctrl-C again to quit without saving." if number == signal.SIGINT else ""
        try:
            os.write(2, f"\nGot {self.signal}: stopping after this step, with a checkpoint.{again}\n".encode())
        except OSError:  # The same Ctrl-C may have ended the other end of a pipe.
            if number == signal.SIGHUP:  # The terminal is gone, and a write to it must not prevent the checkpoint.
                nowhere = os.open(os.devnull, os.O_WRONLY)
                os.dup2(nowhere, 1)
                os.dup2(nowhere, 2)
