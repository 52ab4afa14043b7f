"""Signs of life during long work. They come from a thread, so one slow call cannot hold them up."""

import logging
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field
from threading import Event, Thread
from time import monotonic

from rlhf.config.secrets import plain
from rlhf.tracking.console import can_redraw, stderr_console
from rlhf.tracking.formatting import duration

logger = logging.getLogger(__name__)

FIRST_NOTE_SECONDS = 3.0
SHORTEST_GAP, LONGEST_GAP = 10.0, 60.0
"""Between those, notes are a tenth of the time so far apart."""
ANSWERS_TO_FORECAST = 512
"""Or a quarter of them. Until then, much of the work is in answers that have not ended."""


@dataclass
class Tally:
    total: int
    read: Callable[[], tuple[int, int]]
    """The answers that have ended, and the tokens that have been written."""
    is_share: bool
    """Other processes have as many again."""
    began: float = field(default_factory=monotonic)

    def __str__(self) -> str:
        (ended, tokens), seconds = self.read(), max(monotonic() - self.began, 1e-3)
        text = f"{ended:,} of {self.total:,} answers, {tokens:,} tokens at {tokens / seconds:,.0f} a second"
        if self.is_share:
            text += " in this process"
        if min(self.total / 4, ANSWERS_TO_FORECAST) <= ended < self.total:
            text += f", about {duration(seconds * (self.total - ended) / ended)} left"
        return text


@dataclass
class Work:
    name: str
    tally: Tally | None = None
    began: float = field(default_factory=monotonic)

    def line(self) -> str:
        start, tally = f"{self.name} ({duration(monotonic() - self.began)})", self.tally
        return f"{start}: {tally}" if tally else start


_under_way: list[Work] = []
"""The innermost comes last, and it alone is shown."""


@contextmanager
def showing_progress(name: str) -> Iterator[None]:
    """Work that ends within a few seconds leaves no note."""
    work, has_ended = Work(name), Event()

    def take_notes() -> None:
        gap = FIRST_NOTE_SECONDS
        while not has_ended.wait(gap):
            if _under_way[-1] is work and not (work.tally and _has_live_line()):
                logger.info("%s", work.line())
            gap = min(max((monotonic() - work.began) / 10, SHORTEST_GAP), LONGEST_GAP)

    thread = Thread(target=take_notes, name="progress", daemon=True)
    _under_way.append(work)
    thread.start()
    try:
        yield
    finally:
        has_ended.set()
        thread.join()
        _under_way.pop()


@contextmanager
def counting(tally: Tally) -> Iterator[None]:
    """Adds to the progress that is being shown, if any is. A terminal then gets one line that changes in place."""
    if not _under_way:
        yield
        return
    work = _under_way[-1]
    work.tally = tally
    try:
        with _live_line(work) if _has_live_line() else nullcontext():
            yield
    finally:
        work.tally = None


def _has_live_line() -> bool:
    return os.environ.get("RANK", "0") == "0" and logger.isEnabledFor(logging.INFO) and can_redraw()


def _live_line(work: Work) -> AbstractContextManager[object]:
    from rich.live import Live

    return Live(
        get_renderable=lambda: plain(work.line()),
        console=stderr_console(),
        transient=True,
        refresh_per_second=2,
        redirect_stdout=sys.stdout.isatty(),
    )
