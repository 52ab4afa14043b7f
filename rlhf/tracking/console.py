"""The terminal: notes, tables, and text that cannot drive it. rich is imported on first use, to start quickly."""

import functools
import logging
import os
import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import IO, TYPE_CHECKING

from rlhf.config.secrets import plain, redact_error, redact_message

if TYPE_CHECKING:
    from rich.console import Console


def _console(file: IO[str] | None) -> "Console":
    from rich.console import Console

    class LastingConsole(Console):
        def on_broken_pipe(self) -> None:
            # rich would exit. Ctrl-C on `rlhf train 2>&1 | tee log` closes the pipe while a checkpoint is still due.
            self.quiet = True
            os.dup2(os.open(os.devnull, os.O_WRONLY), self.file.fileno())

    console = LastingConsole(file=file, stderr=True, markup=False, emoji=False, highlight=False, force_jupyter=False)
    if not console.is_terminal and "COLUMNS" not in os.environ:
        console.width = 120  # At the default of 80, a row of figures in a log file would fold.
    return console


@functools.cache
def stderr_console() -> "Console":
    """The one console on standard error. What is printed through it appears above its progress bar."""
    return _console(None)


def can_redraw() -> bool:
    """Whether standard error is a terminal, on which a line can change in place."""
    return stderr_console().is_terminal and not stderr_console().is_dumb_terminal


def say(text: str, style: str = "") -> None:
    """Write a line to standard error, unwrapped, so that paths can be copied and logs searched."""
    from rich.text import Text

    stderr_console().print(Text(plain(text), style), soft_wrap=True)


class _Notes(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        rank = os.environ.get("RANK", "0")
        origin = "" if rank == "0" else f"[rank {rank}] "
        try:
            if record.levelno >= logging.ERROR:
                say(f"{origin}Error: {self.format(record)}", "red")
            elif record.levelno >= logging.WARNING:
                say(f"{origin}Warning: {self.format(record)}", "yellow")
            elif rank == "0":
                say(self.format(record))
        except Exception:
            self.handleError(record)


class _Redaction(logging.Handler):
    """It changes the record itself, because a filter on the `rlhf` logger would not see its children's."""

    def emit(self, record: logging.LogRecord) -> None:
        try:
            record.msg, record.args = redact_message(record.getMessage()), None
            redact_error(record.exc_info[1] if record.exc_info else None)
        except Exception:
            self.handleError(record)


def show_notes() -> None:
    """Send the `rlhf` logger's records to standard error. Processes other than the first show only trouble."""
    logger = logging.getLogger("rlhf")
    if not any(isinstance(handler, _Notes) for handler in logger.handlers):
        logger.addHandler(_Redaction())
        logger.addHandler(_Notes())
    if logger.level == logging.NOTSET:
        logger.setLevel(logging.INFO)


@contextmanager
def notes_for_a_caller() -> Iterator[None]:
    """Shows notes for the length of a call: through the caller's own handlers if there are any, else through ours."""
    logger = logging.getLogger("rlhf")
    level = logger.level
    handlers = [_Redaction()] if logger.hasHandlers() else [_Redaction(), _Notes()]
    logger.handlers = [*handlers, *logger.handlers]
    logger.setLevel(level or logging.INFO)
    try:
        yield
    except Exception as error:
        redact_error(error)
        raise
    finally:
        for handler in handlers:
            logger.removeHandler(handler)
        logger.setLevel(level)


def print_table(
    title: str | None, headers: Sequence[str], rows: Iterable[Sequence[object]], file: IO[str] | None = None
) -> None:
    """Print a table to `file`, by default standard output. Long cells wrap; nothing is cut or read as markup."""
    from rich import box
    from rich.table import Table

    console = stderr_console() if file is sys.stderr else _console(file or sys.stdout)

    def cell(value: object) -> str:
        return plain(str(value)).encode(console.encoding, "backslashreplace").decode(console.encoding)

    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for header in headers:
        table.add_column(cell(header), overflow="fold")
    for row in rows:
        table.add_row(*map(cell, row))
    if title:
        console.print(cell(title), style="bold", soft_wrap=True)
    console.print(table)
    console.print()
