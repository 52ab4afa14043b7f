"""From a file to a table, by its name and, where names mislead, by how it starts."""

import logging
import re
from collections.abc import Collection, Iterator
from itertools import chain, islice
from pathlib import Path

from rlhf.data.csv_files import read_csv
from rlhf.data.csv_header import Header, find_header
from rlhf.data.formats import JSON_SUFFIXES, SUFFIXES, TEXT_SUFFIXES, suffix_of
from rlhf.data.json_files import read_json
from rlhf.data.json_layouts import rows_inside
from rlhf.data.table import Table
from rlhf.data.text_files import TextFile
from rlhf.errors import UserError
from rlhf.types import Row

logger = logging.getLogger(__name__)

BATCH_ROWS = 1024

_JSON_START = re.compile(r'[\[\s]*\{\s*"[^"\n]*"\s*:|\[\s*"(?:[^"\\\n]|\\.)*"\s*,\s*"')
_COLUMN_NAME = re.compile(r"\s*(?:[\w#-]+(?: [\w#-]+){0,2})?\s*")
_JSON_LINE_ENDS = ("{", "}", "[", "]", ",")
_MOST_TITLE_LINES = 5


def read_file(path: Path, expected: Collection[str], encoding: str | None) -> Table:
    """`expected` holds the plain names of the columns that may occur."""
    suffix = suffix_of(path)
    if suffix not in SUFFIXES:
        raise UserError(f"{path}: the name must end in one of {' '.join(SUFFIXES)}. Rename it, or export it as CSV.")
    if suffix not in TEXT_SUFFIXES:
        return Table(str(path), enumerate(_arrow_rows(path), 1), unit="row", from_arrow=True)

    file = TextFile(path, encoding)
    if suffix == ".txt":
        return _plain_text_table(file, expected)
    if suffix in JSON_SUFFIXES or _starts_as_json(file):
        return _json_table(file, expected)
    header = find_header(file, expected)
    if header is None:
        raise UserError(f"{path} has no rows.")
    return _csv_table(file, header)


def summary(error: Exception) -> str:
    """Another library's message, on one line."""
    return " ".join(str(error).split())[:400] or type(error).__name__


def _csv_table(file: TextFile, header: Header) -> Table:
    return Table(str(file.path), read_csv(file, header), separator=header.separator)


def _json_table(file: TextFile, expected: Collection[str]) -> Table:
    name = str(file.path)
    values = read_json(file)
    first_two = list(islice(values, 2))
    if len(first_two) == 1 and isinstance(first_two[0][1], dict):
        rows = rows_inside(name, first_two[0][1], expected)
        if rows is not None:
            return Table(name, enumerate(rows, 1), unit="row")
    return Table(name, chain(first_two, values))


def _starts_as_json(file: TextFile) -> bool:
    filled_lines = (line.strip().removeprefix("\ufeff") for _, line in file.pieces() if line.strip())
    lines = list(islice(filled_lines, 3))
    if not lines:
        return False
    is_whole = lines[0].endswith(_JSON_LINE_ENDS) or len(lines[0]) > 100_000  # Not a prompt that opens with JSON.
    return is_whole and _JSON_START.match("\n".join(line[:1000] for line in lines)) is not None


def _is_surely_header(header: Header, file: TextFile) -> bool:
    """In a `.txt` file, any line may be a prompt."""
    if not header.has_known_name:
        return False
    if not header.has_rows_below:
        return header.separator == "\t"
    if header.width == 1:
        return header.line == 1
    text = next(islice(file.lines(), header.line - 1, None))
    names = text.replace('"', "").lstrip("\ufeff").split(header.separator)
    if header.separator != "\t" and not all(map(_COLUMN_NAME.fullmatch, names)):
        return False  # "Question, what is 2+2?"
    # Line breaks inside values make the lines below uneven, but no prompt has a tab beside a column's name.
    return header.line <= _MOST_TITLE_LINES + 1 and (header.fits_rows_below or header.separator == "\t")


def _plain_text_table(file: TextFile, expected: Collection[str]) -> Table:
    """A prompt a line, unless the file is JSON or a table under another name."""
    numbered = enumerate(map(str.rstrip, file.lines()), 1)
    lines = Table(str(file.path), ((number, line) for number, line in numbered if line))
    if _starts_as_json(file):
        return _json_table(file, expected).known_by(lines)
    header = find_header(file, expected)
    if header and _is_surely_header(header, file):
        return _csv_table(file, header).known_by(lines)
    for separator, name in (("\t", "tab"), (";", "semicolon")):
        if not all(separator in row["prompt"].lstrip() for row in lines):
            continue
        logger.warning(
            "Every line of %s has a %s, and is one prompt as a whole. If the file is a table, give it a header, "
            "and name the prompts' column with data.prompt_column.",
            file.path,
            name,
        )
    return lines


def _arrow_rows(path: Path) -> Iterator[Row]:
    import pyarrow
    import pyarrow.parquet

    try:
        with path.open("rb") as file:
            if suffix_of(path) == ".parquet":
                batches = pyarrow.parquet.ParquetFile(file).iter_batches(BATCH_ROWS)
            else:
                batches = pyarrow.ipc.open_stream(file)
            for batch in batches:
                yield from batch.to_pylist()
    except (pyarrow.ArrowException, ValueError) as error:
        raise UserError(f"{path} is damaged, or not in the format of its name: {summary(error)}") from None
