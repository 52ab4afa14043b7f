"""The kinds of data file, told by their names and, where names mislead, by how they start."""

import os
import re
from collections.abc import Collection
from itertools import islice
from pathlib import Path

from rlhf.data.columns.names import quoted
from rlhf.data.readers.json_files import read_json
from rlhf.data.readers.spreadsheets import Header, find_header, open_workbook, read_csv, read_sheet
from rlhf.data.readers.text import EncodingError, TextFile
from rlhf.data.table import OnDoubt, Table
from rlhf.errors import UserError

JSON_SUFFIXES = (".jsonl", ".json", ".ndjson")
TEXT_SUFFIXES = (*JSON_SUFFIXES, ".csv", ".tsv", ".tab", ".txt")
SUFFIXES = (*TEXT_SUFFIXES, ".xlsx", ".parquet", ".arrow")
HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*", re.ASCII)

_OTHER_WORKBOOKS = (".xls", ".xlsb", ".xlsm", ".ods")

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
    if suffix_of(item) in (*SUFFIXES, *_OTHER_WORKBOOKS):
        return exists or is_one_word  # A mistyped name must not become a prompt either.
    if is_one_word and item.startswith(("builtin:", "reasoning_gym:")):
        return True
    is_hub_id = HUB_ID.fullmatch(item) is not None and item[0].isalpha()  # Not a fraction.
    return is_hub_id or (exists and "/" in item)


def read_file(path: Path, expected: Collection[str], encoding: str | None, doubt: OnDoubt) -> Table:
    """`expected` holds the plain names of the columns that may occur."""
    suffix = suffix_of(path)
    if suffix not in SUFFIXES:
        way_out = "Save it as one of these, or rename it if it is one already."
        raise UserError(f"{path}: the name must end in one of {' '.join(SUFFIXES)}. {way_out}")
    if suffix == ".xlsx":
        sheet = open_workbook(path)
        if isinstance(sheet, dict):
            raise UserError(f"{path} has the sheets {quoted(sheet)}. Name this file as the data, and one as its split.")
        return read_sheet(sheet, expected)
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
    if suffix in JSON_SUFFIXES or _starts_as_json(file):
        return read_json(file, expected)
    header = find_header(file, expected)
    if suffix == ".txt" and not (header and _is_surely_header(header, file)):
        return read_lines(file)
    if header is None:
        raise UserError(f"{path} has no rows.")
    return read_csv(file, header)


def read_lines(file: TextFile) -> Table:
    """A prompt a line."""
    numbered = enumerate(map(str.rstrip, file.lines()), 1)
    return Table(str(file.path), ((number, line) for number, line in numbered if line), kind="lines")


def _is_unicode_beyond_ascii(path: Path) -> bool:
    try:
        return sum(not piece.isascii() for _, piece in TextFile(path).pieces()) > 0
    except EncodingError:
        return False


def _starts_as_json(file: TextFile) -> bool:
    filled_lines = (line.strip() for _, line in file.pieces() if line.strip())
    lines = list(islice(filled_lines, 3)) or [""]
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
