"""From sequences' pages to the spans of one pass. Pages that rows share are read once for all of them."""

import math
from collections.abc import Iterator
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from rlhf.kernels.paged_attention import PAGE, Plan, Span, pages_for
from rlhf.sampling.engine.block_manager import SCRATCH_PAGE
from rlhf.sampling.engine.scheduler import Prefill

MIN_SHARED_PAGES = 2  # A span of its own costs more than reading a single page again.
MIN_PIECE_TOKENS = 8 * PAGE
PARTS_OF_MANY_ROWS = 8
PARTS_OF_FEW_ROWS = 128
"""The most spans that a row may have. Each takes memory for its result, so the more rows, the fewer."""


def prefill_passes(prefills: list[Prefill], budget: int) -> Iterator[list[Prefill]]:
    """The same tokens in the same order, at most `budget` in a pass."""
    pieces: list[Prefill] = []
    room = budget
    for tokens, start, pages, source, target in prefills:
        while tokens:
            piece, tokens = tokens[:room], tokens[room:]
            pieces.append(Prefill(piece, start, pages, source, target))
            source = target
            start += len(piece)
            room -= len(piece)
            if not room:
                yield pieces
                pieces, room = [], budget
    if pieces:
        yield pieces


def prefill_plan(prefills: list[Prefill], span_rows: int) -> Plan:
    """Each span's rows meet their sequence's tokens from the first, so there are no early spans."""
    spans = []
    first_row = 0
    for tokens, start, *_ in prefills:
        for offset in range(0, len(tokens), span_rows):
            rows = min(span_rows, len(tokens) - offset)
            spans.append(Span(first_row + offset, rows, start=0, end=start + offset + rows, part=0))
        first_row += len(tokens)
    table = _page_table([prefill.pages for prefill in prefills])
    owners = np.arange(len(prefills)).repeat([len(prefill.tokens) for prefill in prefills])
    return Plan(table, owners, early=[], last=spans)


def decode_plan(
    pages: list[list[int]],
    positions: list[int],
    rows: int,
    span_rows: int,
    parallel_spans: int,
    min_piece_tokens: int = MIN_PIECE_TOKENS,
) -> Plan:
    """For sequences in the order of their pages, with filler up to `rows`. It holds while they stay in these pages.

    Where there would be fewer than `parallel_spans`, long spans are cut into pieces.
    """
    sequences = len(pages)
    table = _page_table(pages + [[SCRATCH_PAGE]] * (rows - sequences))
    stretches = list(_shared_stretches(table[:sequences]))
    piece_tokens = table.shape[1] * PAGE
    if parallel_spans:
        tokens_read = sum(positions) - sum(shared.tokens_saved(span_rows) for shared in stretches)
        piece_tokens = max(min_piece_tokens, tokens_read // parallel_spans)
    max_parts = min(max(PARTS_OF_MANY_ROWS * parallel_spans // rows, PARTS_OF_MANY_ROWS), PARTS_OF_FEW_ROWS)
    max_shared_parts = max_parts // 2

    # For each row: how many of its tokens its spans cover so far, and how many spans those are.
    covered, parts = [0] * sequences, [0] * sequences
    early = []
    for shared in stretches:
        first_part = parts[shared.rows.start]
        if first_part == max_shared_parts:
            continue
        pieces = _pieces(shared.start, shared.end, piece_tokens, max_shared_parts - first_part)
        for part, (start, end) in enumerate(pieces, start=first_part):
            for row in shared.rows[::span_rows]:
                early.append(Span(row, min(span_rows, shared.rows.stop - row), start, end, part))
        for row in shared.rows:
            covered[row] = shared.end
            parts[row] = first_part + len(pieces)

    last = []
    for row, position in enumerate(positions):
        start, part = covered[row], parts[row]
        if position + 1 - start > piece_tokens:
            for _, end in _pieces(start, position + 1, piece_tokens, max_parts - part)[:-1]:
                early.append(Span(row, 1, start, end, part))
                start, part = end, part + 1
        # It runs to the end of the row's pages, which the steps of a burst go on to fill.
        last.append(Span(row, 1, start, len(pages[row]) * PAGE, part))
    filler = [Span(row, 1, start=0, end=PAGE, part=0) for row in range(sequences, rows)]
    return Plan(table, np.arange(rows), early, last + filler, max_parts, has_few_rows=2 * rows < parallel_spans)


def _page_table(pages: list[list[int]]) -> np.ndarray:
    width = max(map(len, pages))
    table = np.full((len(pages), width), SCRATCH_PAGE, dtype=np.int32)
    for row, own_pages in zip(table, pages, strict=True):
        row[: len(own_pages)] = own_pages
    return table


class _SharedStretch(NamedTuple):
    """Positions at which neighbouring rows have the same pages."""

    rows: range
    start: int
    end: int

    def tokens_saved(self, span_rows: int) -> int:
        """By reading it once for each span, and not for each row."""
        spans = math.ceil(len(self.rows) / span_rows)
        return (self.end - self.start) * (len(self.rows) - spans)


def _shared_stretches(table: np.ndarray) -> Iterator[_SharedStretch]:
    """Walks the tree of the rows' pages from its root, so a stretch comes before those that follow on from it."""
    # Every sequence has a page of its own, so neighbours always differ somewhere.
    pages_shared_with_next = (table[1:] != table[:-1]).argmax(1).tolist()
    branches = [(range(len(table)), 0)] if len(table) > 1 else []
    while branches:
        rows, pages_done = branches.pop()
        depth = min(pages_shared_with_next[rows.start : rows.stop - 1])
        if depth - pages_done >= MIN_SHARED_PAGES:
            yield _SharedStretch(rows, pages_done * PAGE, depth * PAGE)
            pages_done = depth
        forks = [row + 1 for row in rows[:-1] if pages_shared_with_next[row] == depth]
        for first, stop in pairwise([rows.start, *forks, rows.stop]):
            if stop - first > 1:
                branches.append((range(first, stop), pages_done))


def _pieces(start: int, end: int, piece_tokens: int, most: int) -> list[tuple[int, int]]:
    """Cuts a stretch into at most `most` pieces of about `piece_tokens`, each of which starts a page."""
    count = min(most, math.ceil((end - start) / piece_tokens))
    length = pages_for(math.ceil((end - start) / count)) * PAGE
    return list(pairwise([*range(start, end, length), end]))
