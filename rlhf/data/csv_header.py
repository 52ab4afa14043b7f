"""Finding a table's header and separator, under any title or comments."""

import csv
import re
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from itertools import islice

from rlhf.data.columns import plain_name
from rlhf.data.text_files import TextFile

_SEPARATORS = ",;\t|"
_NO_SEPARATOR = "\x1f"  # For a table of one column, whose values then need no quotes.
_EXCEL_HINT = re.compile(r'"?sep=(.)', re.IGNORECASE)
_LINES_SEARCHED = 50


@dataclass(frozen=True)
class Header:
    """A line that may be the header, read with one of the separators."""

    line: int
    separator: str
    width: int
    has_known_name: bool
    fits_rows_below: bool
    has_rows_below: bool
    space_after_separator: bool

    def rank(self) -> tuple[bool, bool, int, int]:
        return self.has_known_name, self.fits_rows_below, -self.line, self.width


def find_header(file: TextFile, expected: Collection[str]) -> Header | None:
    """None for an empty file. `expected` holds the plain names of columns, which tell the header from a title."""
    filled_lines = ((number, line) for number, line in enumerate(file.lines(), 1) if line.strip())
    lines = list(islice(filled_lines, _LINES_SEARCHED))
    separators = _SEPARATORS
    hint = _EXCEL_HINT.match(lines[0][1]) if lines else None
    if hint:
        separators, lines = hint[1], lines[1:]
    candidates = [header for separator in separators for header in _candidates(lines, separator, expected)]
    return max(candidates, key=Header.rank, default=None)


def count_filled(cells: list[str]) -> int:
    return sum(1 for value in cells if value.strip())


def _candidates(lines: list[tuple[int, str]], separator: str, expected: Collection[str]) -> Iterator[Header]:
    split_lines = [(number, line, _split(line, separator)) for number, line in lines]
    rows = [(number, line, cells) for number, line, cells in split_lines if count_filled(cells)]
    widest_above = 0
    previous_number = 0
    for index, (number, line, cells) in enumerate(rows):
        width = count_filled(cells)
        names = {plain_name(value) for value in cells if len(value) < 200}
        known_names = len(names.intersection(expected))
        # A row of data may hold a word such as "question". It is the header only if all above it reads as a title.
        is_under_title = widest_above < max(width, 2) or number > previous_number + 1
        as_wide_below = [len(row) == len(cells) for _, _, row in rows[index + 1 :]]
        separators = len(cells) - 1
        header = Header(
            line=number,
            separator=separator if separators else _NO_SEPARATOR,
            width=width,
            has_known_name=known_names > 1 or (known_names == 1 and is_under_title),
            fits_rows_below=width > 1 and 2 * sum(as_wide_below) >= len(as_wide_below),
            has_rows_below=bool(as_wide_below),
            space_after_separator=separator != "\t" and line.count(separator + " ") == separators > 0,
        )
        yield header
        if header.has_known_name and width > 1:
            return
        previous_number = number
        if not line.startswith("#"):
            widest_above = max(widest_above, width)


def _split(line: str, separator: str) -> list[str]:
    try:
        return next(csv.reader([line[:100_000]], delimiter=separator, skipinitialspace=True))
    except (csv.Error, ValueError):
        return []
