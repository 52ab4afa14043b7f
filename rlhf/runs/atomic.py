"""Files and folders that appear whole or not at all, even if the process is killed or the power fails."""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


def partial_path(path: Path) -> Path:
    return path.with_name(f".{path.name}.partial")


def write_text(path: Path, text: str) -> None:
    partial_path(path).write_text(text, encoding="utf-8")
    publish(path)


@contextmanager
def new_folder(path: Path) -> Iterator[Path]:
    """Yields a folder to fill, which takes the place of `path` if the block succeeds."""
    partial = partial_path(path)
    shutil.rmtree(partial, ignore_errors=True)
    partial.mkdir(parents=True)
    try:
        yield partial
        publish(path)
    finally:
        shutil.rmtree(partial, ignore_errors=True)


def publish(path: Path) -> None:
    partial = partial_path(path)
    for written in (*partial.rglob("*"), partial):
        _flush(written)
    if path.is_dir():
        remove_folder(path)
    partial.replace(path)
    _flush(path.parent)


def remove_folder(path: Path) -> None:
    """Renames it first, so that half a folder never stands under its own name."""
    doomed = path.with_name(f".{path.name}.old.partial")
    shutil.rmtree(doomed, ignore_errors=True)
    shutil.rmtree(path.rename(doomed))


def _flush(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
