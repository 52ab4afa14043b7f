"""Finding a column by the names it usually has."""

import unicodedata
from collections.abc import Iterable, Mapping, Sequence

from rlhf.data.table import Table
from rlhf.errors import UserError
from rlhf.types import Row


class ColumnRoles(dict[str, str | None]):
    """A table's column for each role, such as `prompt`."""

    usual_names: Mapping[str, Sequence[str]]
    """By role."""
    named: frozenset[str] = frozenset()
    """The roles whose column the user named."""
    ignored: frozenset[str] = frozenset()
    """The columns of `data.ignore_columns`."""
    not_ignored: Sequence[str] = ()

    @property
    def spare(self) -> list[str]:
        """The columns that have no role, and so may add to the prompt."""
        return [column for column in self.not_ignored if column not in self.values()]


def plain_name(name: str) -> str:
    """`Final Answer `, `final-answer` and `FinalAnswer` are one name."""
    folded = unicodedata.normalize("NFKC", name).casefold()
    return "".join(folded.replace("_", " ").replace("-", " ").split())


def match_column(table: Table, name: str) -> str | None:
    """The column that `name` means, however it is spelt. With dots, it can be a field inside a column."""
    if name in table.columns:
        return name
    matches = [column for column in table.columns if plain_name(column) == plain_name(name)]
    if len(matches) > 1:
        raise UserError(f"{table.name}: {name!r} could be any of the columns {quoted(matches)}. Rename all but one.")
    if matches:
        return matches[0]
    nested = name.partition(".")[0] in table.columns and any(cell(row, name) is not None for row in table)
    return name if nested else None


def find_column(table: Table, role: str, usual_names: Sequence[str], chosen: str | None = None) -> str | None:
    """The column that the user chose, which must exist, or else the first of the usual ones."""
    if chosen is None:
        matches = (match_column(table, name) for name in usual_names)
        return next(filter(None, matches), None)
    if column := match_column(table, chosen):
        return column
    raise UserError(
        f"data.{role}_column: {table.name} has no column {chosen!r}. Its columns are {quoted(table.columns)}."
    )


def missing_column(table: Table, role: str) -> UserError:
    return UserError(
        f"{table.name}: found no {role} column among {quoted(table.columns)}. Name it with data.{role}_column. "
        "If these are not column names, add a header row."
    )


def cell(row: Row, column: str | None) -> object:
    """A row's value in a column that `match_column` gave, or None."""
    if column is None:
        return None
    if column in row:
        return row[column]
    value: object = row
    for key in column.split("."):
        value = value.get(key) if isinstance(value, dict) else None
    return value


def how_to_ignore(*columns: str) -> str:
    return f"set 'data.ignore_columns=[{','.join(columns)}]'."


def quoted(names: Iterable[str], limit: int = 30) -> str:
    shown = [repr(name[:60]) for name in names]
    more = f" and {len(shown) - limit} more" if len(shown) > limit else ""
    return ", ".join(shown[:limit]) + more
