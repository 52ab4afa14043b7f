"""Keeps two runs out of one folder."""

import errno
import fcntl
import logging
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from rlhf.errors import UserError
from rlhf.runs.folder import RUNS, RunFolder

logger = logging.getLogger(__name__)


@contextmanager
def locked(folder: RunFolder) -> Iterator[None]:
    """Makes the folder if need be. A POSIX record lock dies with its process, and no child inherits it."""
    path = folder.path
    try:
        path.mkdir(parents=True, exist_ok=True)
        # A model object is saved before its run begins, under this lock. Without one, `start` is the user's own.
        own_files = [folder.starting_model] if folder.lock_file.exists() else []
        has_other_files = any(file not in own_files for file in path.glob("[!.]*"))
        if not folder.is_run and has_other_files:
            raise UserError(f"run.dir: {path} is not empty and is not a run's folder. Choose a new or empty one.")
        lock = folder.lock_file.open("a")
    except OSError as error:
        raise UserError(f"run.dir: cannot use {path}: {error.strerror}. Choose another folder.") from None

    with lock:
        try:
            fcntl.lockf(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:
            if error.errno in (errno.EACCES, errno.EAGAIN):
                raise UserError(f"run.dir: a live run is using {path}. Stop it, or choose another folder.") from None
            logger.warning("%s cannot be locked (%s). Take care that no other run uses it.", path, error.strerror)
        try:
            yield
        finally:
            _remove_if_unused(folder)


def has_visible_files(path: Path) -> bool:
    return any(path.glob("[!.]*"))


def _remove_if_unused(folder: RunFolder) -> None:
    """A run that failed before it began leaves nothing behind."""
    with suppress(OSError):
        if list(folder.path.iterdir()) == [folder.lock_file]:
            folder.lock_file.unlink()
            if folder.path.parent == RUNS:
                folder.path.rmdir()
