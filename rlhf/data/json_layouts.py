"""The rows of a file that is a single JSON object: under a key, column by column, or as pandas writes them."""

from collections.abc import Collection, Iterable, Mapping, Sequence

from rlhf.data.columns import plain_name, quoted
from rlhf.errors import UserError
from rlhf.types import Record

_USUAL_KEYS = ("data", "rows", "records", "items", "examples", "instances")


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
