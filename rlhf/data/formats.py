"""The kinds of data file, as their names tell them."""

import os
import re

JSON_SUFFIXES = (".jsonl", ".json", ".ndjson")
TABLE_SUFFIXES = (".csv", ".tsv", ".tab")
TEXT_SUFFIXES = (*JSON_SUFFIXES, *TABLE_SUFFIXES, ".txt")
SUFFIXES = (*TEXT_SUFFIXES, ".parquet", ".arrow")
HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*", re.ASCII)

_UNREADABLE_SUFFIXES = (".xlsx", ".xls", ".ods")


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
