import io
import logging
import re
from queue import SimpleQueue

import pytest
from rich.console import Console

from rlhf.tracking import progress
from rlhf.tracking.progress import Tally, counting, showing_progress


@pytest.fixture
def next_note(monkeypatch):
    """Waits for a note that is begun after the call."""
    notes = SimpleQueue()
    for name in ("FIRST_NOTE_SECONDS", "SHORTEST_GAP", "LONGEST_GAP"):
        monkeypatch.setattr(progress, name, 0.001)
    monkeypatch.setattr(progress.logger, "info", lambda _, line: notes.put(line))

    def wait():
        for _ in range(notes.qsize() + 2):
            notes.get(timeout=60)
        return notes.get(timeout=60)

    return wait


def test_a_log_gets_notes_of_the_innermost_work_while_its_thread_is_busy(next_note):
    with showing_progress("Starting"):
        with showing_progress("Generating"), counting(Tally(8, lambda: (1, 1234), is_share=False)):
            assert re.fullmatch(r"Generating \(\d+s\): 1 of 8 answers, 1,234 tokens at [\d,]+ a second", next_note())
        assert re.fullmatch(r"Starting \(\d+s\)", next_note())


def test_the_time_left_follows_from_the_answers_so_far(monkeypatch):
    monkeypatch.setattr(progress, "monotonic", lambda: 30.0)
    tally = Tally(8, lambda: (2, 600), is_share=True, began=0.0)
    assert str(tally) == "2 of 8 answers, 600 tokens at 20 a second in this process, about 1m 30s left"


def test_a_terminal_gets_one_line_and_only_while_progress_is_shown(monkeypatch, caplog):
    caplog.set_level(logging.INFO, "rlhf")
    console = Console(file=io.StringIO(), force_terminal=True, highlight=False, width=120, _environ={})
    monkeypatch.setattr(progress, "stderr_console", lambda: console)
    monkeypatch.setattr(progress, "can_redraw", lambda: True)
    tally = Tally(8, lambda: (1, 5), is_share=False)
    with counting(tally):
        pass
    assert not console.file.getvalue()
    with showing_progress("Generating"), counting(tally):
        pass
    assert "1 of 8 answers, 5 tokens" in console.file.getvalue()
