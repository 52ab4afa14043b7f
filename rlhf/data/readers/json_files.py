"""JSON and JSONL. One reader takes both, since files are often named for the other."""

import io
import json
import re
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from itertools import chain
from pathlib import Path

from rlhf.data.columns.names import plain_name, quoted
from rlhf.data.readers.text import TextFile
from rlhf.data.table import MAX_ROW_CHARS, TOO_DEEP, TOO_LARGE
from rlhf.errors import UserError
from rlhf.types import Record

MAX_DOCUMENT_CHARS = 1_000_000_000
"""For a file that is not a row a line, and so has to be read at once."""

_GAP = re.compile(r"\s*,?\s*")
_A_LIST_A_LINE = re.compile(r"\[.*\][ \t]*\n\s*\[")
_decode = json.JSONDecoder().raw_decode

_USUAL_KEYS = ("data", "rows", "records", "items", "examples", "instances")


def read_json(file: TextFile) -> Iterator[tuple[int, object]]:
    """Values that follow each other, or the items of an array, each with its line."""
    pieces = _without_remarks(file.pieces())
    is_first = True
    for number, piece in pieces:
        if piece.isspace():
            continue
        if not is_first and len(piece) > MAX_ROW_CHARS + 1:
            raise UserError(f"{file.path}, line {number}: {TOO_LARGE}")
        may_be_array = is_first and piece.lstrip().startswith("[")
        value = None if may_be_array else _whole_value(piece)
        if value is None:
            rest = _joined(file.path, chain([piece], (later for _, later in pieces)))
            yield from _values_in(file.path, rest, number, may_be_array)
            return
        yield number, value
        is_first = False


def _without_remarks(pieces: Iterable[tuple[int, str]]) -> Iterator[tuple[int, str]]:
    """No line of JSON starts as a code fence or a comment does, so such lines can be made blank."""
    previous = 0
    for number, piece in pieces:
        is_remark = number > previous and piece.lstrip().startswith(("```", "//"))
        yield number, "\n" if is_remark else piece
        previous = number


def _whole_value(line: str) -> object:
    try:
        return json.loads(line)
    except (ValueError, RecursionError):  # It goes on in the next line, or `_values_in` will explain it.
        return None


def _joined(path: Path, pieces: Iterable[str]) -> str:
    text = io.StringIO()
    for piece in pieces:
        text.write(piece)
        if text.tell() > MAX_DOCUMENT_CHARS:
            limit = f"the limit of {MAX_DOCUMENT_CHARS:,} characters"
            raise UserError(f"{path} is over {limit}. Save the rows as JSONL, one a line.")
    return text.getvalue()


def _values_in(path: Path, text: str, line: int, may_be_array: bool) -> Iterator[tuple[int, object]]:
    """One at a time, so that each has its line, and a large array never becomes objects all at once."""
    text = text.lstrip()
    in_array = may_be_array and not _A_LIST_A_LINE.match(text)
    counted, position = 0, _after_gap(text, int(in_array))
    while True:
        line += text.count("\n", counted, position)
        counted = position
        if text[position : position + 1] in ("", "]"):
            break
        try:
            value, end = _decode(text, position)
        except (ValueError, RecursionError) as error:
            raise UserError(f"{path}, line {line}: {_explain(error, position, line)}") from None
        yield line, value
        position = _after_gap(text, end)

    ending = text[position:].strip()
    if in_array and not ending:
        raise UserError(f"{path}, line {line}: the file ends before its closing `]`. Was it cut short?")
    if in_array and ending != "]":
        line += ending[: len(ending) - len(ending[1:].lstrip())].count("\n")
    if ending != ("]" if in_array else ""):
        raise UserError(f"{path}, line {line}: there is a stray `]`, or more text after the array's end. Remove it.")


def _after_gap(text: str, position: int) -> int:
    gap = _GAP.match(text, position)
    return gap.end() if gap else position


def _explain(error: Exception, start: int, line: int) -> str:
    if isinstance(error, RecursionError):
        return TOO_DEEP
    if not isinstance(error, json.JSONDecodeError):
        return "a number has too many digits. Put it in quotes."
    following = error.doc[error.pos : error.pos + 100]
    if error.msg.startswith("Unterminated") or not following.strip():
        return "the file ends in the middle of this row. Was it cut short?"
    line += error.doc.count("\n", start, error.pos)
    cause = f"{error.msg.removesuffix(' at')} on line {line}, at {following[:30]!r}"
    return f"not valid JSON ({cause}). JSON has double quotes, \\n for a line break and no comma at the end."


def rows_inside(name: str, document: Record, expected: Collection[str]) -> Sequence[object] | None:
    """None if the object is itself one row. `expected` holds the plain names of columns."""
    lists = {key: value for key, value in document.items() if isinstance(value, list) and not _holds_messages(value)}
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


def _holds_messages(items: list[object]) -> bool:
    return any(map(_is_message, items))


def _is_message(item: object) -> bool:
    return isinstance(item, dict) and ("role" in item or "from" in item)
