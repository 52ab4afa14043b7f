"""From one source to its examples, and the choice of those that `data.holdout` sets aside."""

import logging
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Generic

import numpy as np

from rlhf.config.schema.data import SourceConfig, SourcesConfig
from rlhf.data.cells import prompt_key
from rlhf.data.columns import ColumnRoles, find_column, match_column, plain_name, quoted
from rlhf.data.mixture import SourceDataset, T
from rlhf.data.sources import pick_split, read_table
from rlhf.data.table import Table
from rlhf.errors import UserError

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class RowFormat(Generic[T]):
    """What a kind of run wants from a table."""

    roles: Mapping[str, Sequence[str]]
    """The usual column names for each role, best first. The key `data.<role>_column` overrides them."""
    prepare: Callable[[Table, ColumnRoles], SourceDataset[T]]
    """Checks a table's rows, given the column found for each role."""
    other_names: Sequence[str] = ()
    """Further columns that a header may have."""


class SourceLoader(Generic[T]):
    def __init__(self, data: SourcesConfig, row_format: RowFormat[T]) -> None:
        self.data = data
        self.row_format = row_format

    def load(self, source: SourceConfig, opened: object, training: bool) -> SourceDataset[T]:
        name = source.path
        roles = self.row_format.roles
        unknown = source.columns.keys() - roles.keys()
        if unknown:
            raise UserError(f"{name}: `columns` takes {quoted(roles)}, not {quoted(sorted(unknown))}.")
        if isinstance(opened, Mapping):
            if training:
                split = pick_split("data.split", name, opened, source.split, ["train"])
            else:
                split = pick_split("data.eval_split", name, opened, source.eval_split, ["test", "validation"])
            name = f"{name} ({split})"
            opened = opened[split]

        chosen = {role: source.columns.get(role) or getattr(self.data, f"{role}_column") for role in roles}
        usual_names = [usual for names in roles.values() for usual in names]
        names = [*usual_names, *chosen.values(), *self.row_format.other_names]
        table = self.read(name, opened, {plain_name(column) for column in names if column}, source.encoding)

        found = ColumnRoles({role: find_column(table, role, usual, chosen[role]) for role, usual in roles.items()})
        found.usual_names = roles
        found.named = frozenset(role for role in roles if chosen[role])
        found.ignored = frozenset(match_column(table, column) or column for column in self.data.ignore_columns)
        found.not_ignored = [column for column in table.columns if column not in found.ignored]
        examples = self.prepare(table, found)
        taken = "".join(f", {role} from {column!r}" for role, column in found.items() if column)
        logger.info("%s: %s rows%s.", table.name, f"{len(examples.rows):,}", taken)
        return examples

    def read(self, name: str, opened: object, expected: Collection[str], encoding: str | None) -> Table:
        return read_table(name, opened, expected, encoding)

    def prepare(self, table: Table, found: ColumnRoles) -> SourceDataset[T]:
        return self.row_format.prepare(table, found)

    def hold_out(
        self, parts: list[SourceDataset[T]], holdout: float
    ) -> tuple[list[SourceDataset[T]], list[SourceDataset[T]]]:
        """The training and the held-out examples."""
        pairs = self.split(parts, holdout)
        train = [kept for kept, _ in pairs]
        held_out = [replace(aside, dropped=0, weight=None) for _, aside in pairs]
        count = sum(len(part.rows) for part in held_out)
        logger.info("Held out %d of %d rows for evaluation.", count, sum(len(part.rows) for part in parts))
        return train, held_out

    def split(self, parts: list[SourceDataset[T]], holdout: float) -> list[tuple[SourceDataset[T], SourceDataset[T]]]:
        keys = [np.array([prompt_key(part.asked(row)) for row in part.rows.tolist()]) for part in parts]
        last = last_held_out_key(np.concatenate(keys), holdout)
        return [(part.select(own > last), part.select(own <= last)) for part, own in zip(parts, keys, strict=True)]


def last_held_out_key(keys: np.ndarray, holdout: float) -> int:
    """The lowest keys are held out. Keys are hashes, so the seed and the order of rows play no part."""
    keys = np.sort(keys)
    count = int(holdout) if holdout >= 1 else max(1, round(holdout * len(keys)))
    last = keys[min(count, len(keys)) - 1]
    if last == keys[-1]:
        raise UserError(
            f"data.holdout={holdout} leaves nothing to train on: there are {len(np.unique(keys)):,} different prompts. "
            "Lower it. If the prompts differ in another column, name that in data.prompt_template."
        )
    return int(last)
