"""JSON and JSONL. One reader takes both, since files are often named for the other."""

import io
import json
import re
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from itertools import chain, islice

from rlhf.data.columns.names import plain_name, quoted
from rlhf.data.readers.text import TextFile
from rlhf.data.table import TOO_DEEP, Table
from rlhf.errors import UserError
from rlhf.types import Record

MAX_DOCUMENT_CHARS = 1_000_000_000
"""For a file that is not a row a line, and so has to be read at once."""

_USUAL_KEYS = ("data", "rows", "records", "items", "examples", "instances")
_REMARKS = ("```", "//")  # No line of JSON starts as a code fence or a comment does.
_ARRAY_START = re.compile(r"\s*\[")
_NEXT_VALUE = re.compile(r"\s*+,?+\s*+(\S)")
_decode = json.JSONDecoder().raw_decode


def read_json(file: TextFile, expected: Collection[str]) -> Table:
    """`expected` holds the plain names of columns."""
    name = str(file.path)
    if _has_a_row_a_line(file):
        lines = ((number, line) for number, line in enumerate(file.lines(), 1) if not _is_remark(line))
        return Table(name, (value for number, line in lines for value in _values(name, line.rstrip(), number)))
    text = _whole_text(file)
    values = _values(name, text, line=1, array_start=_ARRAY_START.match(text))
    first_two = list(islice(values, 2))
    document = first_two[0][1] if len(first_two) == 1 else None
    rows = _rows_inside(name, document, expected) if isinstance(document, dict) else None
    return Table(name, chain(first_two, values)) if rows is None else Table(name, enumerate(rows, 1), unit="row")


def _has_a_row_a_line(file: TextFile) -> bool:
    filled = (piece for _, piece in file.pieces() if piece.strip() and not _is_remark(piece))
    try:
        json.loads(next(filled, ""))
    except (ValueError, RecursionError):
        return False
    return next(filled, None) is not None


def _is_remark(line: str) -> bool:
    return line.lstrip().startswith(_REMARKS)


def _whole_text(file: TextFile) -> str:
    text = io.StringIO()
    previous = 0
    for number, piece in file.pieces():
        text.write("\n" if number > previous and _is_remark(piece) else piece)
        previous = number
        if text.tell() > MAX_DOCUMENT_CHARS:
            limit = f"the limit of {MAX_DOCUMENT_CHARS:,} characters"
            raise UserError(f"{file.path} is over {limit}. Save the rows as JSONL, one a line.")
    return text.getvalue()


def _values(name: str, text: str, line: int, array_start: re.Match[str] | None = None) -> Iterator[tuple[int, object]]:
    """An array's items, or values that follow each other as jq writes them. The text starts on `line`.

    They are taken one at a time, so that each has its line, and a large array never becomes objects all at once.
    """
    start, end = 0, array_start.end() if array_start else 0
    while found := _NEXT_VALUE.match(text, end):
        line += text.count("\n", start, found.start(1))
        start = found.start(1)
        if array_start and found[1] == "]":
            if text[found.end() :].strip():
                raise UserError(f"{name}, line {line}: there is more text after the array's end. Remove it.")
            return
        try:
            value, end = _decode(text, start)
        except (ValueError, RecursionError) as error:
            raise UserError(f"{name}, line {line}: {_explain(error, start, line)}") from None
        yield line, value
    if array_start:
        raise UserError(f"{name}, line {line}: the file ends before its closing `]`. Was it cut short?")


def _explain(error: Exception, start: int, line: int) -> str:
    if isinstance(error, RecursionError):
        return TOO_DEEP
    if not isinstance(error, json.JSONDecodeError):
        return "a number has too many digits. Put it in quotes."
    following = error.doc[error.pos : error.pos + 100]
    if error.msg.startswith("Unterminated") or not following.strip():
        return "the JSON that starts here breaks off before its end. Was it cut short?"
    line += error.doc.count("\n", start, error.pos)
    cause = f"{error.msg.removesuffix(' at')} on line {line}, at {following[:30]!r}"
    return f"not valid JSON ({cause}). JSON has double quotes, \\n for a line break and no comma at the end."


def _rows_inside(name: str, document: Record, expected: Collection[str]) -> Sequence[object] | None:
    """Under a key, column by column, or as pandas writes them. None if the object is itself one row."""
    lists = {
        key: value for key, value in document.items() if isinstance(value, list) and not any(map(_is_message, value))
    }
    objects = {key: value for key, value in document.items() if isinstance(value, dict) and not _is_message(value)}
    if len(document) == 1 and any(lists.values()):
        return next(iter(lists.values()))
    single_values = document.keys() - lists.keys() - objects.keys()
    if _has_column_name(single_values, expected):
        first_row = next(iter(lists.get("data", lists.get("rows", []))), None)
        if isinstance(first_row, dict) and _has_column_name(first_row, expected):
            raise UserError(
                f"{name} could be one row, with {quoted(sorted(single_values))}, or the list of rows in it. "
                "Save the rows alone, as a JSON list or as JSONL."
            )
        return None
    if "columns" in lists and "data" in lists and all(isinstance(row, list) for row in lists["data"]):
        return _from_lists_of_values(name, lists["columns"], lists["data"])
    if objects and len(objects) == len(document):
        return _from_indexed(objects, expected)

    row_lists = {key: value for key, value in lists.items() if value and all(isinstance(row, dict) for row in value)}
    usual = [key for key in _USUAL_KEYS if key in lists]
    if _has_column_name(lists.keys() - row_lists.keys(), expected):
        return _from_columns(name, lists)
    if usual:
        return lists[usual[0]]
    if len(row_lists) > 1:
        raise UserError(f"{name} holds several lists of rows: {quoted(row_lists)}. Save each as a file of its own.")
    if row_lists:
        return next(iter(row_lists.values()))
    are_equally_long = len({len(values) for values in lists.values()}) == 1
    return _from_columns(name, lists) if are_equally_long and not single_values else None


def _from_columns(name: str, columns: Mapping[str, list[object]]) -> list[Record]:
    """`{"question": [...], "answer": [...]}`."""
    if len({len(values) for values in columns.values()}) > 1:
        lengths = ", ".join(f"{column!r} has {len(values)}" for column, values in columns.items())
        raise UserError(f"{name} holds a list for each column, but their lengths differ: {lengths}. Make them equal.")
    return [dict(zip(columns, values, strict=True)) for values in zip(*columns.values(), strict=True)]


def _from_lists_of_values(name: str, columns: list[str], rows: list[list[object]]) -> list[Record]:
    """pandas' `orient="split"`."""
    for number, values in enumerate(rows, 1):
        if len(values) != len(columns):
            raise UserError(f"{name}, row {number}: there are {len(columns)} columns, but {len(values)} values.")
    return [dict(zip(map(str, columns), values, strict=True)) for values in rows]


def _from_indexed(objects: Mapping[str, Record], expected: Collection[str]) -> list[Record] | None:
    """pandas' default, `{"question": {"0": ...}}`, and its `orient="index"`, `{"0": {"question": ...}}`."""
    inner_keys = list(dict.fromkeys(key for inner in objects.values() for key in inner))
    if _has_column_name(objects, expected) or all(key.isdigit() for key in inner_keys):
        is_index = all(len(inner) == len(inner_keys) for inner in objects.values())
        if not is_index and not all(key.isdigit() for key in inner_keys):
            return None
        return [{column: values.get(index) for column, values in objects.items()} for index in inner_keys]
    return list(objects.values())


def _has_column_name(keys: Iterable[str], expected: Collection[str]) -> bool:
    return any(plain_name(key) in expected for key in keys)


def _is_message(item: object) -> bool:
    return isinstance(item, dict) and ("role" in item or "from" in item)
