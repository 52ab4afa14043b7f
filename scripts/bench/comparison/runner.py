"""Starts each job in a process of its own, and stops it at a limit of memory or of time."""

import json
import os
import pickle
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

from scripts.bench.comparison import one
from scripts.bench.comparison.cases import Job, Result

SCRIPTS = Path(__file__).resolve().parents[2]
SECONDS_BETWEEN_LOOKS = 0.2
# vLLM stays on this machine, and on a CPU takes every core and a cache of 2 GB. Your own values win.
ENVIRONMENT = {
    "VLLM_HOST_IP": "127.0.0.1",
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_CPU_KVCACHE_SPACE": "2",
    "VLLM_CPU_NUM_OF_RESERVED_CPU": "0",
}


@dataclass(frozen=True)
class Limits:
    gigabytes: float
    minutes: float


def measure(job: Job, python: Path, limits: Limits, log: Path) -> Result:
    """The job's figures, or its `error`."""
    with tempfile.TemporaryDirectory(dir=log.parent) as name:
        folder = Path(name)
        # The job finds these scripts, but the `rlhf` that its own Python has installed.
        (folder / "scripts").symlink_to(SCRIPTS)
        (folder / one.JOB).write_bytes(pickle.dumps(job))
        for _ in range(job.case.launches):
            result = _launch(python, folder, limits, log)
            if "error" in result:
                break
        return result


def _launch(python: Path, folder: Path, limits: Limits, log: Path) -> Result:
    launched = time.time()
    with log.open("w") as output:
        process = subprocess.Popen(
            [python, "-m", one.__name__],
            cwd=folder,
            env=ENVIRONMENT | os.environ | {"PYTHONPATH": str(folder)},
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            start_new_session=True,
        )
    try:
        peak_gb, error = _watch(process, limits)
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()
    if error or process.returncode:
        return {"error": error or _last_error(log, process.returncode), "peak_gb": peak_gb}

    result = json.loads((folder / one.RESULT).read_text()) | {"peak_gb": peak_gb}
    if "ended" in result:
        result["seconds"] = result.pop("ended") - launched
    if "began" in result:
        result["start"] = result.pop("began") - launched
    return result


def _watch(process: subprocess.Popen[bytes], limits: Limits) -> tuple[float, str | None]:
    """Waits for the process to end or to pass a limit. Returns its peak in GB, and the limit that it passed."""
    deadline = time.monotonic() + 60 * limits.minutes
    peak_gb = 0.0
    while True:
        ended, status, usage = os.wait4(process.pid, os.WNOHANG)
        if ended:
            process.returncode = os.waitstatus_to_exitcode(status)
            # The system's own figure misses no moment, but it is of one process.
            return max(peak_gb, usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e9), None
        peak_gb = max(peak_gb, _resident_gb(process.pid))
        if peak_gb > limits.gigabytes:
            return peak_gb, f"stopped at {limits.gigabytes:.3g} GB"
        if time.monotonic() > deadline:
            return peak_gb, f"stopped after {limits.minutes:g} minutes"
        time.sleep(SECONDS_BETWEEN_LOOKS)


def _resident_gb(pid: int) -> float:
    """With its workers. What they share with it, such as libraries, counts once."""
    total = 0
    with suppress(psutil.Error):
        parent = psutil.Process(pid)
        total += parent.memory_info().rss
        for child in parent.children(recursive=True):
            memory = child.memory_info()
            total += memory.rss - getattr(memory, "shared", 0)
    return total / 1e9


def _last_error(log: Path, status: int) -> str:
    lines = log.read_text(errors="replace").splitlines()
    errors = [line for line in lines if "Error: " in line]
    return errors[-1][:160] if errors and status > 0 else f"exited with {status}"
