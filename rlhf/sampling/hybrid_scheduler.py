"""The scheduler of a model with recurrent layers, whose sequences need a state as well as pages.

Keys and values can be cut off at any token, but a state cannot be wound back. So a sequence can start only from where
a state was saved: after a prompt's last full page, and where two prompts were seen to part.
"""

from collections import OrderedDict

from rlhf.kernels.cache import PAGE
from rlhf.kernels.states import BLANK_SLOT, FIRST_ROW_SLOT
from rlhf.sampling.engine.scheduler import Admission, Prefill, Scheduler
from rlhf.sampling.engine.sequence import Sequence


class HybridScheduler(Scheduler):
    """The slots of the running sequences come first, with no gap, and then those of the saved states."""

    def __init__(self, max_rows: int, burst: int) -> None:
        super().__init__(max_rows, burst)
        self.row_slots = 0
        self._unused_slots: list[int] = []
        self._saved: OrderedDict[int, int] = OrderedDict()
        """The slot of the state after a page, by the page's serial number. The least recently used comes first."""
        self._just_started: dict[tuple[str, tuple[int, ...]], Sequence] = {}
        """By key and tokens, the sequences of this admission. Their states can be copied until they take a step."""

    def use_slots(self, rows: int, saved: int) -> None:
        """The states that were saved so far are forgotten."""
        self.row_slots = rows
        first_saved = FIRST_ROW_SLOT + rows
        self._unused_slots = list(reversed(range(first_saved, first_saved + saved)))
        self._saved.clear()

    def admit(self) -> Admission:
        moves = self._close_gaps()
        admission = super().admit()
        admission.state_moves = moves
        self._just_started.clear()
        return admission

    def _remember(self, sequence: Sequence) -> None:
        """A burst may have taken the state past the sequence's end, and its pages are of no use without one."""

    def _close_gaps(self) -> list[tuple[int, int]]:
        wanted = range(FIRST_ROW_SLOT, FIRST_ROW_SLOT + len(self.running))
        gaps = sorted(set(wanted) - {sequence.slot for sequence in self.running})
        outside = [sequence for sequence in self.running if sequence.slot not in wanted]
        moves = []
        for sequence, gap in zip(outside, gaps, strict=True):
            moves.append((sequence.slot, gap))
            sequence.slot = gap
        return moves

    def _start(self, sequence: Sequence, admission: Admission) -> bool:
        if len(self.running) == self.row_slots:
            return False
        sequence.slot = FIRST_ROW_SLOT + len(self.running)
        tokens = sequence.fed_tokens()
        start = (sequence.request.prompt.key, tuple(tokens))
        if twin := self._just_started.get(start):
            return self._fork(twin, sequence, admission)
        if not self._start_from_saved(sequence, tokens, admission):
            return False
        if tokens:  # Otherwise its own state is only a copy, and is not there yet when copies are made.
            self._just_started[start] = sequence
        return True

    def _fork(self, twin: Sequence, sequence: Sequence, admission: Admission) -> bool:
        full_pages, rest = divmod(sequence.position, PAGE)
        found = twin.pages[: full_pages + bool(rest)]
        if not self._take_pages(sequence, found, full_pages):
            return False
        if rest:
            admission.copies.append((found[-1], sequence.pages[full_pages]))
        admission.state_copies.append((twin.slot, sequence.slot))
        return True

    def _start_from_saved(self, sequence: Sequence, tokens: list[int], admission: Admission) -> bool:
        # The last token is always fed anew, so that the state reaches the sequence's slot by a prefill.
        full_pages = max(len(tokens) - 1, 0) // PAGE
        key = sequence.request.prompt.key
        known = self.pool.find(tokens[: full_pages * PAGE], key)
        done = max((count for count, entry in enumerate(known, start=1) if entry.serial in self._saved), default=0)
        if not self._take_pages(sequence, [entry.page for entry in known[:done]], done):
            return False
        if not tokens:
            admission.state_copies.append((BLANK_SLOT, sequence.slot))
            return True

        source = BLANK_SLOT
        if done:
            self._saved.move_to_end(known[done - 1].serial)
            source = self._saved[known[done - 1].serial]
        self.pool.remember(tokens[: full_pages * PAGE], sequence.pages, key)
        entries = self.pool.find(tokens[: full_pages * PAGE], key)
        for pages in sorted({len(known), full_pages} - {done}):
            target = self._slot_to_save(entries[pages - 1].serial)
            piece = tokens[done * PAGE : pages * PAGE]
            admission.prefills.append(Prefill(piece, done * PAGE, sequence.pages, source, target))
            done, source = pages, target
        admission.prefills.append(Prefill(tokens[done * PAGE :], done * PAGE, sequence.pages, source, sequence.slot))
        return True

    def _slot_to_save(self, serial: int) -> int:
        slot = self._unused_slots.pop() if self._unused_slots else self._saved.popitem(last=False)[1]
        self._saved[serial] = slot
        return slot
