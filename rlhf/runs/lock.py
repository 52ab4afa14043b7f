"""Keeps two commands from writing one folder or file, also on a file system whose locks do not work."""

import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from filelock import FileLock, SoftFileLease, Timeout

from rlhf.errors import UserError
from rlhf.runs.folder import RUNS, RunFolder

HEARTBEAT_SECONDS = 1.0
LEASE_SECONDS = 30.0
"""A holder on another machine that has been silent for this long is dead."""


class InUse(Exception):
    """A live process has the lock."""


@contextmanager
def holding_lock(path: Path) -> Iterator[None]:
    """Takes two locks. The kernel's holds while a process is paused, but NFS and Lustre may refuse it or keep it to
    one machine. The lease is only a file with a heartbeat, and so works there too.
    """
    with ExitStack() as stack:
        try:
            stack.enter_context(FileLock(path, blocking=False, fallback_to_soft=False))
        except Timeout:
            raise InUse from None
        except OSError:
            path.touch()  # This fails too, unless only the locking did.
        stack.enter_context(_leasing(path.with_name(f"{path.name}.lease")))
        yield


@contextmanager
def _leasing(path: Path) -> Iterator[None]:
    def last_beat() -> int | None:
        with suppress(FileNotFoundError):
            return path.stat().st_mtime_ns
        return None

    lease = SoftFileLease(path, lease_duration=LEASE_SECONDS, heartbeat_interval=HEARTBEAT_SECONDS)
    first_beat = last_beat()
    try:
        holding = lease.acquire(2 * LEASE_SECONDS, cancel_check=lambda: last_beat() not in (first_beat, None))
    except Timeout:
        raise InUse from None
    with holding:
        yield


def is_live(folder: RunFolder) -> bool:
    """Whether a process is training there. It writes nothing, since the folder may be read-only."""
    lease = folder.lock_file.with_name(f"{folder.lock_file.name}.lease")
    with suppress(FileNotFoundError):
        return time.time() - lease.stat().st_mtime < LEASE_SECONDS
    return False


@contextmanager
def locked(folder: RunFolder) -> Iterator[None]:
    """Makes the folder if need be."""
    path = folder.path
    absolute = RunFolder(path.absolute())  # The user's code may change the working directory.
    with ExitStack() as stack:
        try:
            path.mkdir(parents=True, exist_ok=True)
            # A model object is saved before its run begins, under this lock. Without one, `start` is the user's own.
            own_files = [folder.starting_model] if folder.lock_file.exists() else []
            has_other_files = any(file not in own_files for file in path.glob("[!.]*"))
            if not folder.is_run and has_other_files:
                raise UserError(f"run.dir: {path} is not empty and is not a run's folder. Choose a new or empty one.")
            stack.enter_context(holding_lock(absolute.lock_file))
        except InUse:
            raise UserError(f"run.dir: a live run is using {path}. Stop it, or choose another folder.") from None
        except OSError as error:
            raise UserError(f"run.dir: cannot use {path}: {error.strerror}. Choose another folder.") from None
        try:
            yield
        finally:
            was_unused = _remove_lock_if_unused(absolute)
            stack.close()
            if was_unused and path.parent == RUNS:
                with suppress(OSError):
                    absolute.path.rmdir()


def _remove_lock_if_unused(folder: RunFolder) -> bool:
    """A run that failed before it began leaves nothing behind."""
    with suppress(OSError):
        if all(file.name.startswith(folder.lock_file.name) for file in folder.path.iterdir()):
            folder.lock_file.unlink()
            return True
    return False
