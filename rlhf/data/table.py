"""The rows of one source, each with its place in the file."""

import hashlib
import json
import pickle
from array import array
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import contextmanager

import numpy as np

from rlhf.errors import UserError
from rlhf.types import Row

NumberedRows = Iterable[tuple[int, object]]
OnDoubt = Callable[[str], None]
"""Gets the message about data that could be read in two ways, which names the key that settles it."""

MAX_ROW_CHARS = 10_000_000
MAX_DEPTH = 100
TOO_LARGE = f"the row is over the limit of {MAX_ROW_CHARS:,} characters. Shorten or remove it."
TOO_DEEP = f"the row is nested over the limit of {MAX_DEPTH} levels. Flatten or remove it."


def refuse(problem: str) -> None:
    raise UserError(problem)


def summary(error: Exception) -> str:
    """Another library's message, on one line."""
    return " ".join(str(error).split())[:400] or type(error).__name__


def _pickled(value: object) -> str:
    return pickle.dumps(value, protocol=4).hex()


_to_json = json.JSONEncoder(ensure_ascii=False, check_circular=False, default=_pickled).encode


class Table:
    """Rows are kept pickled: that takes a fraction of the memory, and nobody can change them through a reference."""

    def __init__(
        self,
        name: str,
        rows: NumberedRows,
        unit: str = "line",
        separator: str = "",
        padded_columns: Collection[str] = (),
        is_plain_text: bool = False,
        is_workbook: bool = False,
    ) -> None:
        self.name = name
        self.separator = separator
        """Of a CSV file."""
        self.padded_columns = padded_columns
        """Where Arrow gives each call's arguments and each tool's parameters the keys of all the others, as nulls."""
        self.is_plain_text = is_plain_text
        """Whether each row is a line of a `.txt` file."""
        self.is_workbook = is_workbook
        self.doubt: OnDoubt = refuse
        self._unit = unit
        self._rows: list[bytes] = []
        self._numbers = array("q")
        columns: Row = {}
        digest = hashlib.sha256()
        for number, value in rows:
            self._numbers.append(number)
            row = value if isinstance(value, dict) else self._bare_prompt(value)
            digest.update(self._checked_bytes(row))
            self._rows.append(pickle.dumps(row))
            columns.update(row)
        if not self._rows:
            raise UserError(f"{name} has no rows.")
        if not all(isinstance(column, str) for column in columns):
            raise UserError(f"{name}: column names must be text, but they are {list(columns)}.")
        self.columns = list(columns)
        self._digest = digest.hexdigest()

    def __len__(self) -> int:
        return len(self._rows)

    def __getitem__(self, index: int) -> Row:
        return pickle.loads(self._rows[index])

    def __iter__(self) -> Iterator[Row]:
        return map(pickle.loads, self._rows)

    def identity(self, rows: np.ndarray) -> bytes:
        """What a run checks when it resumes. It is made of the rows as stored, so cells are interpreted only in use."""
        return self._digest.encode() + rows.astype("<i8").tobytes()

    def place(self, index: int) -> str:
        return f"{self._unit} {self._numbers[index]}"

    def where(self, index: int) -> str:
        return f"{self.name}, {self.place(index)}"

    @contextmanager
    def naming_row(self, index: int) -> Iterator[None]:
        """Puts the row's place before any error about it."""
        try:
            yield
        except UserError as error:
            raise UserError(f"{self.where(index)}: {error}") from None

    def _bare_prompt(self, value: object) -> Row:
        if not isinstance(value, str | list):
            raise UserError(f"{self.where(-1)}: a row is an object, a text or a list of messages, not {value!r:.40}.")
        return {"prompt": value}

    def _checked_bytes(self, row: Row) -> bytes:
        try:
            text = _to_json(row)
            if len(text) > MAX_ROW_CHARS:
                raise UserError(f"{self.where(-1)}: {TOO_LARGE}")
            if text.count("[") + text.count("{") > MAX_DEPTH and _too_deep(row):
                raise RecursionError
            return text.encode()
        except RecursionError:
            raise UserError(f"{self.where(-1)}: {TOO_DEEP}") from None
        except UnicodeEncodeError as error:
            half = ascii(error.object[error.start])
            raise UserError(f"{self.where(-1)}: {half} is half of a character, as in a cut emoji. Remove it.") from None
        except (TypeError, AttributeError, pickle.PicklingError) as error:
            raise UserError(f"{self.where(-1)}: a value cannot be stored ({error}). Use plain values.") from None


def _too_deep(row: Row) -> bool:
    level: list[Iterable[object]] = [row]
    for _ in range(MAX_DEPTH):
        children: list[object] = []
        for item in level:
            children += item.values() if isinstance(item, dict) else item
        level = [child for child in children if isinstance(child, dict | list | tuple)]
        if not level:
            return False
    return True
