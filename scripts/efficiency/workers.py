"""Trains many small runs at once, in processes that stay, since starting one takes as long as a run."""

import gc
import multiprocessing
import os
import shutil
import sys
import time
import traceback
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from queue import SimpleQueue

import rlhf
from rlhf.runs.folder import RunFolder
from rlhf.runs.logs import dumps_by_step

ONLY_METRICS = ("checkpoint.every=0", "checkpoint.minutes=0", "log.wandb.mode=disabled")
SHARING_A_DEVICE = ("model.compile=false", "train.check_memory=false", "train.micro_batch_tokens=4096")
CACHE = "rollout.cache_tokens=32768"
ATTEMPTS = 3


@dataclass(frozen=True)
class Job:
    folder: Path
    keys: tuple[str, ...]
    command: str = "train"

    @property
    def is_done(self) -> bool:
        return RunFolder(self.folder).summary_file.exists()


class Workers:
    def __init__(self, count: int, logs: Path) -> None:
        logs.mkdir(parents=True, exist_ok=True)
        self._count, self._logs, self._began = count, logs, time.monotonic()
        if count > 1:
            os.environ["OMP_NUM_THREADS"] = "1"
        # A pool each, since a pool breaks as a whole when one of its processes dies.
        self._idle: SimpleQueue[ProcessPoolExecutor] = SimpleQueue()
        for _ in range(count):
            self._idle.put(self._new_worker())

    def run(self, jobs: Sequence[Job]) -> None:
        """Those that are not done, in order. One that fails is tried again, and does not stop the others."""
        with ThreadPoolExecutor(self._count) as threads:
            list(threads.map(self._see_through, [job for job in dict.fromkeys(jobs) if not job.is_done]))

    def run_all(self, jobs: Sequence[Job]) -> None:
        """For runs of which none can be spared."""
        self.run(jobs)
        if failed := [str(job.folder) for job in jobs if not job.is_done]:
            raise SystemExit(f"The result would be wrong without {', '.join(failed)}. The same command tries again.")

    def close(self) -> None:
        for _ in range(self._count):
            self._idle.get().shutdown(wait=False)

    def _see_through(self, job: Job) -> None:
        worker = self._idle.get()
        for _ in range(ATTEMPTS):
            error = worker.submit(_run, job, self._count > 1).exception()
            outcome = f"failed: {error!r:.300}" if error else "done"
            print(f"{time.monotonic() - self._began:4.0f} s  {job.folder}: {outcome}", flush=True)
            if not error:
                break
            worker.shutdown(wait=False)  # After an error on a GPU, a process may never get it back.
            worker = self._new_worker()
        self._idle.put(worker)

    def _new_worker(self) -> ProcessPoolExecutor:
        return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), _start, (self._logs,))


def _start(logs: Path) -> None:
    rlhf.tune_process()
    with (logs / f"{os.getpid()}.txt").open("a") as log:
        for stream in (sys.stdout, sys.stderr):
            os.dup2(log.fileno(), stream.fileno())


def _run(job: Job, shares_device: bool) -> None:
    import torch

    keys = [*ONLY_METRICS, *job.keys, f"run.dir={job.folder}"]
    if shares_device:
        keys = [*SHARING_A_DEVICE, *([CACHE] if job.command == "train" else []), *keys]
    shutil.rmtree(job.folder, ignore_errors=True)
    try:
        getattr(rlhf, job.command)(keys)
    except Exception:
        traceback.print_exc()
        raise
    finally:
        if job.command == "train":
            _keep_metrics(RunFolder(job.folder))
    gc.collect()
    torch.cuda.empty_cache()


def _keep_metrics(folder: RunFolder) -> None:
    """And the first and last completions, to read."""
    for weights in (folder.model, folder.checkpoints):
        shutil.rmtree(weights, ignore_errors=True)
    folder.report_file.unlink(missing_ok=True)
    for dumps in (folder.rollouts, folder.evals):
        for file in list(dumps_by_step(dumps).values())[1:-1]:
            file.unlink()
