"""Runs each check in a process of its own, so that one that hangs or leaves CUDA unusable costs only itself."""

import json
import os
import shutil
import signal
import subprocess
import sys
import time
from collections import deque
from collections.abc import Generator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from tempfile import mkdtemp

from scripts.gpu_check.harness.context import RESULT_FILE
from scripts.gpu_check.harness.results import Result
from scripts.gpu_check.harness.worker import SHOW_STACKS
from scripts.gpu_check.pack import ROOT
from scripts.gpu_check.stages import Check

LEAST_SHARE_OF_LIMIT = 1 / 3
"""A check is not started with less time left than this, which is about what it needs."""
LOG_CHARACTERS = 100_000


@dataclass(frozen=True)
class Launch:
    """How every check's process starts."""

    output: Path
    environment: Mapping[str, str]
    tiny: bool = False
    python: Sequence[str] = (sys.executable, "-m")
    """What comes before a module's name."""


@dataclass(frozen=True)
class Ending:
    name: str
    result: Result | None
    """None if the stage's time ran out first, which says nothing against the check."""
    log: str


def run_checks(checks: Sequence[Check], launch: Launch, seconds: float, jobs: int = 1) -> Generator[Ending, None, None]:
    """Yields the checks as they end, and is over within `seconds`. Those that do not fit in that time are left."""
    deadline = time.monotonic() + seconds
    waiting, running = deque(checks), list[_Process]()
    try:
        while waiting or running:
            if waiting and _has_room(waiting[0], running, jobs):
                check = waiting.popleft()
                if deadline - time.monotonic() >= LEAST_SHARE_OF_LIMIT * check.limit:
                    running.append(_Process(check, launch))
            elif ended := next((one for one in running if one.has_ended or one.is_late(deadline)), None):
                ending = ended.ending()
                running.remove(ended)
                ended.remove()
                yield ending
            else:
                time.sleep(0.05)
    finally:
        for process in running:
            process.remove()


def _has_room(check: Check, running: list["_Process"], jobs: int) -> bool:
    all_share = check.shares_gpu and all(process.check.shares_gpu for process in running)
    return not running or (all_share and len(running) < jobs)


class _Process:
    def __init__(self, check: Check, launch: Launch) -> None:
        self.check = check
        self.folder = Path(mkdtemp(prefix=f"gpu-check-{check.name}-"))
        self.log_file = self.folder / "log.txt"
        job = {
            "function": check.function,
            "arguments": check.arguments,
            "folder": str(self.folder),
            "output": str(launch.output),
            "tiny": launch.tiny,
        }
        self.started = time.monotonic()
        with self.log_file.open("w") as log:
            self.process = subprocess.Popen(
                [*launch.python, "scripts.gpu_check.harness.worker", json.dumps(job)],
                cwd=ROOT,
                env=launch.environment,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                process_group=0,  # So that its reward and compiler workers can be ended with it.
            )

    @property
    def has_ended(self) -> bool:
        return self.process.poll() is not None

    def is_late(self, deadline: float) -> bool:
        return time.monotonic() > min(deadline, self.started + self.check.limit)

    def ending(self) -> Ending:
        seconds, code = time.monotonic() - self.started, self.process.poll()
        if code is None:
            self.process.send_signal(SHOW_STACKS)
            time.sleep(0.3)
        file = self.folder / RESULT_FILE
        result = Result(**json.loads(file.read_text())) if file.exists() else Result()
        result.seconds = seconds
        log = self.log_file.read_text(errors="replace")[-LOG_CHARACTERS:]
        if code is None and seconds < self.check.limit:
            return Ending(self.check.name, None, "\n".join([log, *result.faults, *result.figures]))
        if code is None:
            result.faults.append(f"It was stopped at its limit of {self.check.limit:.0f} s. The log shows where it was")
        elif code or not file.exists():
            result.faults.append(f"Its process ended with code {code}")
        return Ending(self.check.name, result, log)

    def remove(self) -> None:
        with suppress(ProcessLookupError):
            os.killpg(self.process.pid, signal.SIGKILL)
        self.process.wait()
        shutil.rmtree(self.folder, ignore_errors=True)
