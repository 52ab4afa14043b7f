"""From what the user named (a file, a folder, a hub id, generated data or Python rows) to a table."""

import difflib
import os
import re
from collections.abc import Collection, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from rlhf.data.builtin import BUILTIN
from rlhf.data.columns import quoted
from rlhf.data.csv_files import read_csv
from rlhf.data.json_files import read_json
from rlhf.data.table import Row, Table
from rlhf.data.text_files import read_text
from rlhf.errors import UserError
from rlhf.hub import cache_if_hub_is_unreachable

_JSON, _CSV = (".jsonl", ".json", ".ndjson"), (".csv", ".tsv", ".tab")
_TEXT = (*_JSON, *_CSV, ".txt")
_FORMATS = (*_TEXT, ".parquet", ".arrow")
_HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*", re.ASCII)
_BATCH_ROWS = 1024


def open_source(key: str, name: str, config: str | None, split: str | None) -> Any:
    """A file's path, rows, or a mapping from the names of splits to either. `key` is for messages."""
    if name.startswith("builtin:"):
        if generate := BUILTIN.get(name.removeprefix("builtin:")):
            return generate()
        raise UserError(f"{key}: there is no {name!r}. Choose from {quoted(f'builtin:{known}' for known in BUILTIN)}.")
    path = Path(os.path.expanduser(name))
    if os.path.isdir(path):
        return _open_folder(key, path, config, split)
    if os.path.exists(path):
        return path
    missing = f"{key}: there is no file or folder {name!r}" + ("" if path.is_absolute() else f" in {Path.cwd()}")
    if similar := _similar_file(path):
        missing += f" (did you mean {similar!r}?)"
    if not _HUB_ID.fullmatch(name) or _suffix(path) in _FORMATS:
        raise UserError(missing + ("." if path.suffix or similar else ". A hub id has the form owner/name."))
    return _load_dataset(f"{missing}, and the hub did not give it", name, config, split)


def pick_split(key: str, name: str, splits: Mapping[str, Any], chosen: str | None, usual: Iterable[str]) -> str:
    if chosen is None and len(splits) == 1:
        return next(iter(splits))
    for split in [chosen] if chosen else usual:
        if split in splits:
            return split
    raise UserError(f"{name} has no split {chosen or next(iter(usual))!r}. Set {key} to one of {quoted(splits)}.")


def read_table(name: str, source: Any, expected: Collection[str] = ()) -> Table:
    """`source` is a file's path, a `Dataset` or any rows. `expected` helps to find a CSV file's header."""
    if isinstance(source, Path):
        try:
            return _read_file(source, expected)
        except OSError as error:
            raise UserError(f"{source} cannot be read: {error.strerror or error}.") from None
    if hasattr(source, "with_format"):
        source = _dataset_rows(source)
    elif hasattr(source, "columns") or isinstance(source, str | bytes | Mapping) or not isinstance(source, Iterable):
        raise UserError(f"{name} must be a Dataset or a list of rows, not a {type(source).__name__}.")
    return Table(name, enumerate(source, 1), unit="row")


def _read_file(path: Path, expected: Collection[str]) -> Table:
    suffix = _suffix(path)
    if suffix in _JSON:
        return Table(str(path), read_json(path))
    if suffix in _CSV:
        return Table(str(path), read_csv(path, expected))
    if suffix == ".txt":
        return Table(str(path), read_text(path))
    if suffix in _FORMATS:
        return Table(str(path), enumerate(_arrow_rows(path), 1), unit="row")
    raise UserError(f"{path}: the name must end in one of {' '.join(_FORMATS)}. Rename it, or export it as CSV.")


def _suffix(path: Path) -> str:
    return os.path.splitext(path.name.lower().removesuffix(".gz"))[1]


def _similar_file(path: Path) -> str | None:
    try:
        matches = difflib.get_close_matches(path.name, os.listdir(path.parent), n=1)
    except (OSError, ValueError):
        return None
    return str(path.with_name(matches[0])) if matches else None


def _open_folder(key: str, folder: Path, config: str | None, split: str | None) -> Any:
    failure = f"{key}: the folder {folder} cannot be read as a data set"
    if (folder / "dataset_dict.json").exists() or (folder / "state.json").exists():
        import datasets

        try:
            return datasets.load_from_disk(str(folder))
        except Exception as error:
            raise UserError(f"{failure}: {_summary(error)}") from None
    if any(folder.rglob("*.parquet")):
        return _load_dataset(failure, str(folder), config, split)
    # `datasets` would change the values in text files, so each is a split that our own readers take.
    files = [file for file in sorted(folder.glob("[!.]*")) if _suffix(file) in _TEXT]
    splits = {file.name.partition(".")[0]: file for file in files}
    if not files or len(splits) < len(files):
        raise UserError(f"{failure}. Name a file in it, or a list of files.")
    return splits


def _load_dataset(failure: str, name: str, config: str | None, split: str | None) -> Any:
    import datasets

    try:
        with cache_if_hub_is_unreachable(name):
            if split and not split.isidentifier():  # A slice or a sum, such as train[:1000].
                return {split: datasets.load_dataset(name, config, split=split)}
            return datasets.load_dataset(name, config)
    except Exception as error:  # The network, the hub and each format have error types of their own.
        hint = " Check data.config." if "config" in str(error).lower() else ""
        raise UserError(f"{failure}: {_summary(error)}{hint}") from None


def _dataset_rows(dataset: Any) -> Iterator[Row]:
    if not hasattr(dataset, "__len__"):
        raise UserError("A streamed data set may never end. Pass a part of it: list(dataset.take(100_000)).")
    if dataset.format["type"] != "custom":  # A transform is kept, but not a conversion to tensors.
        dataset = dataset.with_format(None)
    for batch in dataset.iter(_BATCH_ROWS):
        for values in zip(*batch.values(), strict=True):
            yield dict(zip(batch, values, strict=True))


def _arrow_rows(path: Path) -> Iterator[Row]:
    import pyarrow
    import pyarrow.parquet

    try:
        with path.open("rb") as file:
            if _suffix(path) == ".parquet":
                batches = pyarrow.parquet.ParquetFile(file).iter_batches(_BATCH_ROWS)
            else:
                batches = pyarrow.ipc.open_stream(file)
            for batch in batches:
                yield from batch.to_pylist()
    except (pyarrow.ArrowException, ValueError) as error:
        raise UserError(f"{path} is damaged, or not in the format of its name: {_summary(error)}") from None


def _summary(error: Exception) -> str:
    return " ".join(str(error).split())[:400] or type(error).__name__
