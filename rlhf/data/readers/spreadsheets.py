"""CSV and TSV as spreadsheets and people write them, with the header under any title. Every value is text."""

import csv
import logging
import re
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

from rlhf.data.columns.names import plain_name
from rlhf.data.readers.text import TextFile
from rlhf.data.table import MAX_ROW_CHARS, TOO_LARGE, NumberedRows
from rlhf.errors import UserError

_SEPARATORS = ",;\t|"
_NO_SEPARATOR = "\x1f"  # For a table of one column, whose values then need no quotes.
_EXCEL_HINT = re.compile(r'"?sep=(.)', re.IGNORECASE)
_LINES_SEARCHED = 50

logger = logging.getLogger(__name__)

NumberedCells = Iterator[tuple[int, list[str]]]

_QUOTING = 'Put a value with separators, line breaks or quotes in "quotes", and double the quotes inside it.'
_TOTAL_LABELS = ("Total", "TOTAL", "Grand Total")
_ONLY_NUMBERS = re.compile(r"\W*\d[\W\d]*")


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


class _QuoteError(UserError):
    pass


def read_csv(file: TextFile, header: Header) -> NumberedRows:
    path = file.path
    csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_CHARS))
    is_quoted = header.separator != "\t" or _quotes_are_valid(file, header)
    if not is_quoted:
        logger.info("%s is not quoted as spreadsheets do it, so its quotes are kept as part of the text.", path)
    if header.line > 1:
        logger.info("%s: the header is on line %d; what is above it is left out.", path, header.line)

    records = _records(file, header, is_quoted)
    _, names = next(records)
    places = _column_places(f"{path}, line {header.line}", names)
    width = max(places.values()) + 1
    unnamed = [place for place in range(width) if place not in places.values()]
    widest = 0  # Rows may end in empty cells, as many as the header or the first row has.
    for line, cells in _without_footer(path, records):
        widest = widest or max(len(names), len(cells))
        if not width <= len(cells) <= widest or count_filled(cells[width:]):
            problem = f"the header names {width} columns, but this row has {len(cells)}"
            raise UserError(f"{path}, line {line}: {problem} (the separator is {header.separator!r}). {_QUOTING}")
        if text := next((cells[place] for place in unnamed if len(cells[place].split()) > 2), None):
            file.doubt(f"{path}, line {line}: {text!r:.60} is in a column with no name. Name it, or remove it.")
            unnamed = []
        repeats_header = cells == names and width > 1  # As in files that were joined.
        if not repeats_header:
            yield line, {name: cells[place] for name, place in places.items()}


def _records(file: TextFile, header: Header, is_quoted: bool) -> NumberedCells:
    """The records that are not blank, from the header on, each with the line it starts on."""
    reader = csv.reader(
        islice(file.lines(), header.line - 1, None),
        delimiter=header.separator,
        skipinitialspace=header.space_after_separator,
        quoting=csv.QUOTE_MINIMAL if is_quoted else csv.QUOTE_NONE,
        strict=True,
    )
    line = header.line
    try:
        for cells in reader:
            if any(map(str.strip, cells)):
                yield line, cells
            line = header.line + reader.line_num
    except csv.Error as error:
        problem = TOO_LARGE if "limit" in str(error) else f"a quote is not closed where its value ends. {_QUOTING}"
        raise _QuoteError(f"{file.path}, line {line}: {problem}") from None


def _quotes_are_valid(file: TextFile, header: Header) -> bool:
    """Tab-separated files are often written with no quoting at all, and then a value may start with a quote."""
    seen_quoting = False
    try:
        for _, cells in _records(file, header, is_quoted=True):
            seen_quoting = seen_quoting or any(value.startswith('"') for value in cells)
    except _QuoteError:
        if seen_quoting:
            raise
        return False
    return True


def _column_places(where: str, names: list[str]) -> dict[str, int]:
    """Columns without a name, such as the index that pandas writes, are left out."""
    places: dict[str, int] = {}
    for place, name in enumerate(map(str.strip, names)):
        if name in places:
            raise UserError(f"{where}: the header has two columns named {name[:60]!r}. Rename one.")
        if name:
            places[name] = place
    return places


def _without_footer(path: Path, records: NumberedCells) -> NumberedCells:
    last = next(records, None)
    if last is None:
        return
    for record in records:
        yield last
        last = record
    line, (label, *values) = last
    if label.strip() in _TOTAL_LABELS and _ONLY_NUMBERS.fullmatch("".join(values)):
        logger.warning("%s, line %d: left out, as it looks like a row of totals.", path, line)
    elif label != "```":  # The end of a code fence, whose start was read as a title.
        yield last
