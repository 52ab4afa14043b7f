"""The kinds of data file, told by their names and, where names mislead, by how they start."""

import os
import re
from collections.abc import Collection
from itertools import chain, islice
from pathlib import Path

from rlhf.data.readers.json_files import read_json, rows_inside
from rlhf.data.readers.spreadsheets import Header, find_header, read_csv
from rlhf.data.readers.text import EncodingError, TextFile
from rlhf.data.table import OnDoubt, Table
from rlhf.errors import UserError

JSON_SUFFIXES = (".jsonl", ".json", ".ndjson")
TABLE_SUFFIXES = (".csv", ".tsv", ".tab")
TEXT_SUFFIXES = (*JSON_SUFFIXES, *TABLE_SUFFIXES, ".txt")
SUFFIXES = (*TEXT_SUFFIXES, ".parquet", ".arrow")
HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*", re.ASCII)

_UNREADABLE_SUFFIXES = (".xlsx", ".xls", ".ods")

_JSON_START = re.compile(r'[\[\s]*\{\s*"[^"\n]*"\s*:|\[\s*"(?:[^"\\\n]|\\.)*"\s*,\s*"')
_COLUMN_NAME = re.compile(r"\s*(?:[\w#-]+(?: [\w#-]+){0,2})?\s*")
_JSON_LINE_ENDS = ("{", "}", "[", "]", ",")
_MOST_TITLE_LINES = 5


def suffix_of(path: str | os.PathLike[str]) -> str:
    """`.csv` for `a.CSV` and for `a.csv.gz`."""
    name = os.path.basename(path).lower().removesuffix(".gz")
    return os.path.splitext(name)[1]


def source_names(data: object) -> list[str] | None:
    """The items of a list that names files, folders or data sets. None if it holds anything else, such as prompts."""
    if not isinstance(data, list | tuple) or not data or not all(map(_names_a_source, data)):
        return None
    return [os.fspath(item) for item in data]


def _names_a_source(item: object) -> bool:
    if not isinstance(item, str):
        return isinstance(item, os.PathLike)
    is_one_word = len(item.split()) == 1
    exists = os.path.exists(os.path.expanduser(item))
    if suffix_of(item) in (*SUFFIXES, *_UNREADABLE_SUFFIXES):
        return exists or is_one_word  # A mistyped name must not become a prompt either.
    if is_one_word and item.startswith(("builtin:", "reasoning_gym:")):
        return True
    is_hub_id = HUB_ID.fullmatch(item) is not None and item[0].isalpha()  # Not a fraction.
    return is_hub_id or (exists and "/" in item)


def read_file(path: Path, expected: Collection[str], encoding: str | None, doubt: OnDoubt) -> Table:
    """`expected` holds the plain names of the columns that may occur."""
    suffix = suffix_of(path)
    if suffix not in SUFFIXES:
        raise UserError(f"{path}: the name must end in one of {' '.join(SUFFIXES)}. Rename it, or export it as CSV.")
    if suffix not in TEXT_SUFFIXES:
        from rlhf.data.readers.arrow import read_arrow

        return read_arrow(path)

    file = TextFile(path, encoding, doubt)
    _, first_line = next(file.pieces(), (1, ""))
    if first_line.startswith("version https://git-lfs"):
        raise UserError(f"{path} is a Git LFS pointer, not the data. Run `git lfs pull`.")
    if encoding and "utf" not in encoding.lower() and _is_unicode_beyond_ascii(path):
        doubt(
            f"{path} is Unicode, and data.encoding={encoding} would garble it. If only some of the files need that, "
            f"name it for them alone, as in 'data.train=[{{path: FILE, encoding: {encoding}}}]'."
        )
    if suffix == ".txt":
        return _plain_text_table(file, expected)
    if suffix in JSON_SUFFIXES or _starts_as_json(file):
        return _json_table(file, expected)
    header = find_header(file, expected)
    if header is None:
        raise UserError(f"{path} has no rows.")
    return _csv_table(file, header)


def read_lines(file: TextFile) -> Table:
    """A prompt a line."""
    numbered = enumerate(map(str.rstrip, file.lines()), 1)
    return Table(str(file.path), ((number, line) for number, line in numbered if line), is_plain_text=True)


def _is_unicode_beyond_ascii(path: Path) -> bool:
    try:
        return sum(not piece.isascii() for _, piece in TextFile(path).pieces()) > 0
    except EncodingError:
        return False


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
    filled_lines = (line.strip() for _, line in file.pieces() if line.strip())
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
    names = text.replace('"', "").split(header.separator)
    if header.separator != "\t" and not all(map(_COLUMN_NAME.fullmatch, names)):
        return False  # "Question, what is 2+2?"
    # Line breaks inside values make the lines below uneven, but no prompt has a tab beside a column's name.
    return header.line <= _MOST_TITLE_LINES + 1 and (header.fits_rows_below or header.separator == "\t")


def _plain_text_table(file: TextFile, expected: Collection[str]) -> Table:
    """A prompt a line, unless the file is JSON or a table under another name."""
    if _starts_as_json(file):
        return _json_table(file, expected)
    header = find_header(file, expected)
    if header and _is_surely_header(header, file):
        return _csv_table(file, header)
    return read_lines(file)
