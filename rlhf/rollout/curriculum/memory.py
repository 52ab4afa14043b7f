"""What the built-in curricula keep their knowledge by: a row's columns, and tables of a bounded size."""

from typing import TypeVar

from rlhf.data.columns.names import cell, match_column, quoted
from rlhf.data.prompts import PromptSet
from rlhf.errors import UserError
from rlhf.runtime.seeds import derive_seed
from rlhf.tracking.figures import column_values

T = TypeVar("T")

MOST_REMEMBERED = 4096
"""The state is copied in every step, and sent to other processes."""


def remember(table: dict[str, T], key: str, value: T) -> None:
    """A full table forgets the entry that was written longest ago."""
    table.pop(key, None)
    table[key] = value
    if len(table) > MOST_REMEMBERED:
        del table[next(iter(table))]


class Column:
    """One that a key names. Each source may spell it in its own way, and some may lack it."""

    def __init__(self, prompts: PromptSet, key: str, name: str) -> None:
        self._prompts = prompts
        self._names = list(dict.fromkeys(filter(None, (match_column(part.table, name) for part in prompts.parts))))
        if not self._names:
            columns = dict.fromkeys(column for part in prompts.parts for column in part.table.columns)
            raise UserError(f"{key}: the training data has no column {name!r}. It has: {quoted(columns) or 'none'}.")

    def value(self, index: int) -> object:
        row = self._prompts.row(index)
        return next((value for name in self._names if (value := cell(row, name)) is not None), None)


def pools_of(by: Column | None, index: int) -> list[str]:
    """One for each of the row's values in `curriculum.by`. They are hashed, since a value may be of any length."""
    values = column_values({"by": by.value(index)}, "by") if by else []
    return [f"{derive_seed(value):x}" for value in values]
