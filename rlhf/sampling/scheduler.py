"""Decides which sequences run, and gives them pages. It touches no tensor."""

from collections import deque
from dataclasses import dataclass, field
from typing import NamedTuple

from rlhf.kernels.cache import PAGE, pages_for
from rlhf.sampling.pages import PagePool
from rlhf.sampling.sequence import Sequence


class Prefill(NamedTuple):
    """Tokens whose keys and values are to be computed."""

    tokens: list[int]
    start: int
    pages: list[int]


@dataclass
class Admission:
    """What the device must do before new sequences can decode: the prefills in order, and then the copies."""

    prefills: list[Prefill] = field(default_factory=list)
    copies: list[tuple[int, int]] = field(default_factory=list)
    """From one page to another. Each sequence writes on in its own copy of a partly filled page."""


class Scheduler:
    def __init__(self, max_rows: int, burst: int) -> None:
        """A burst is the steps that the device takes on one plan."""
        self.max_rows, self.burst = max_rows, burst
        self.pool = PagePool()
        self.waiting: deque[Sequence] = deque()
        self.running: dict[Sequence, None] = {}  # The oldest first.

    def pages_wanted(self) -> tuple[int, int]:
        """The pool's size with which the longest open request can run alone, and that with which none is preempted."""
        requests = [sequence.request for sequence in (*self.running, *self.waiting)]
        lengths = [len(request.prompt) - 1 + request.sampling.stop.max_new_tokens for request in requests]
        own = [pages_for(length) - (len(one.prompt) - 1) // PAGE for one, length in zip(requests, lengths, strict=True)]
        prompts = sum((len(prompt) - 1) // PAGE for prompt in {tuple(request.prompt) for request in requests})
        rows = min(len(requests), self.max_rows)
        spare = 2  # The scratch page, and one to copy from.
        return spare + pages_for(max(lengths)), spare + prompts + sum(sorted(own)[-rows:]) + rows

    def extend(self) -> bool:
        """Gives the running sequences pages for another burst. False if there are too few."""
        for sequence in self.running:
            missing = self._pages_needed(sequence) - len(sequence.pages)
            if missing > self.pool.free:
                return False
            sequence.pages += [self.pool.take() for _ in range(missing)]
        return True

    def preempt(self) -> None:
        """The youngest sequence waits again. What is left of its pages by then need not be computed anew."""
        youngest = next(reversed(self.running))
        self.retire(youngest)
        self.waiting.appendleft(youngest)

    def retire(self, sequence: Sequence) -> None:
        del self.running[sequence]
        self.pool.remember(sequence.fed_tokens(), sequence.pages)
        self.pool.give_back(sequence.pages)
        sequence.pages = []

    def admit(self) -> Admission:
        admission = Admission()
        while self.waiting and len(self.running) < self.max_rows and self._start(self.waiting[0], admission):
            self.running[self.waiting.popleft()] = None
        self.pool.give_back([source for source, _ in admission.copies])
        return admission

    def next_burst(self) -> tuple[list[Sequence], int]:
        """Its rows and its steps. The rows are in the order of their pages, so those that share some are neighbours."""
        batch = sorted((sequence for sequence in self.running if sequence.remaining), key=lambda one: one.pages)
        return batch, min([self.burst, *(sequence.remaining for sequence in batch)])

    def _start(self, sequence: Sequence, admission: Admission) -> bool:
        tokens = sequence.fed_tokens()
        found = self.pool.find(tokens)
        shared = found[: len(tokens) // PAGE]
        missing = self._pages_needed(sequence) - len(shared)
        revived = sum(not self.pool.references[page] for page in found)
        # A page is left for each running sequence, or this one would soon be preempted.
        if missing + revived + len(self.running) > self.pool.free:
            return False
        self.pool.share(found)
        sequence.pages = shared + [self.pool.take() for _ in range(missing)]
        if len(found) > len(shared):
            admission.copies.append((found[-1], sequence.pages[len(shared)]))
        elif (start := len(shared) * PAGE) < len(tokens):
            admission.prefills.append(Prefill(tokens[start:], start, sequence.pages))
            self.pool.remember(tokens, sequence.pages)
        return True

    def _pages_needed(self, sequence: Sequence) -> int:
        return pages_for(sequence.position + min(self.burst, sequence.remaining))
