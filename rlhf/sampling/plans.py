"""From sequences' pages to the spans of one pass. Pages that rows share are read once for all of them."""

from collections.abc import Iterator
from itertools import pairwise

import numpy as np

from rlhf.kernels.cache import MAX_PARTS, PAGE, Plan, Span, pages_for
from rlhf.sampling.pages import SCRATCH_PAGE
from rlhf.sampling.scheduler import Prefill

MIN_SHARED_PAGES = 2  # A span of its own costs more than reading a single page again.
MAX_SHARED_PARTS = MAX_PARTS // 2
MIN_PIECE = 8 * PAGE


def prefill_passes(prefills: list[Prefill], budget: int) -> Iterator[list[Prefill]]:
    """The same tokens in the same order, at most `budget` in a pass."""
    pieces: list[Prefill] = []
    room = budget
    for tokens, start, pages in prefills:
        while tokens:
            piece, tokens = tokens[:room], tokens[room:]
            pieces.append(Prefill(piece, start, pages))
            start, room = start + len(piece), room - len(piece)
            if not room:
                yield pieces
                pieces, room = [], budget
    if pieces:
        yield pieces


def prefill_plan(prefills: list[Prefill], span_rows: int) -> Plan:
    spans, first_row = [], 0
    for tokens, start, _ in prefills:
        for offset in range(0, len(tokens), span_rows):
            rows = min(span_rows, len(tokens) - offset)
            spans.append(Span(first_row + offset, rows, 0, start + offset + rows, 0))
        first_row += len(tokens)
    owners = np.arange(len(prefills)).repeat([len(prefill.tokens) for prefill in prefills])
    return Plan(_table([prefill.pages for prefill in prefills]), owners, [], spans)


def decode_plan(pages: list[list[int]], positions: list[int], rows: int, span_rows: int, parallel_spans: int) -> Plan:
    """For sequences in the order of their pages, with filler up to `rows`. It holds while they stay in these pages.

    Where there would be fewer than `parallel_spans`, long spans are cut into pieces.
    """
    filler = rows - len(pages)
    table = _table(pages + [[SCRATCH_PAGE]] * filler)
    piece = max(MIN_PIECE, sum(positions) // parallel_spans) if parallel_spans else table.shape[1] * PAGE
    covered, parts = [0] * len(pages), [0] * len(pages)
    early = []
    for first, stop, start, end in _shared_stretches(table[: len(pages)]):
        if parts[first] == MAX_SHARED_PARTS:
            continue
        cuts = _cuts(start, end, piece, MAX_SHARED_PARTS - parts[first])
        for part, stretch in enumerate(pairwise(cuts), start=parts[first]):
            early += [Span(row, min(span_rows, stop - row), *stretch, part) for row in range(first, stop, span_rows)]
        covered[first:stop] = [end] * (stop - first)
        parts[first:stop] = [parts[first] + len(cuts) - 1] * (stop - first)

    last = []
    for row, position in enumerate(positions):
        cuts = _cuts(covered[row], position + 1, piece, MAX_PARTS + 1 - parts[row])[:-1]
        early += [Span(row, 1, *stretch, part) for part, stretch in enumerate(pairwise(cuts), start=parts[row])]
        last.append(Span(row, 1, cuts[-1], len(pages[row]) * PAGE, parts[row] + len(cuts) - 1))
    last += [Span(row, 1, 0, PAGE, 0) for row in range(len(pages), rows)]
    return Plan(table, np.arange(rows), early, last)


def _table(pages: list[list[int]]) -> np.ndarray:
    table = np.full((len(pages), max(map(len, pages))), SCRATCH_PAGE, dtype=np.int32)
    for row, own in zip(table, pages, strict=True):
        row[: len(own)] = own
    return table


def _shared_stretches(table: np.ndarray) -> Iterator[tuple[int, int, int, int]]:
    """(first row, row after the last, first position, position after the last), each before those that follow it."""
    # Every sequence has a page of its own, so neighbours always differ somewhere.
    common = (table[1:] != table[:-1]).argmax(1).tolist()
    branches = [(0, len(table), 0)]
    while branches:
        first, stop, done = branches.pop()
        if stop - first < 2:
            continue
        depth = min(common[first : stop - 1])
        if depth - done >= MIN_SHARED_PAGES:
            yield first, stop, done * PAGE, depth * PAGE
            done = depth
        forks = [row + 1 for row in range(first, stop - 1) if common[row] == depth]
        branches += [(start, end, done) for start, end in pairwise([first, *forks, stop])]


def _cuts(start: int, end: int, piece: int, most: int) -> list[int]:
    """The bounds of up to `most` stretches of about `piece` tokens, each of which starts a page."""
    count = min(most, -(-(end - start) // piece))
    return [*range(start, end, pages_for(-(-(end - start) // count)) * PAGE), end]
