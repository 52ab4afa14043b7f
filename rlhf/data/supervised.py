"""What the data of `rlhf sft`, `rm` and `dpo` has in common: one scan, which encodes and checks every row."""

from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, InitVar, dataclass, field
from typing import TYPE_CHECKING, Generic, cast

import numpy as np

from rlhf.chat.renderer import Renderer
from rlhf.config.schema.data import LabelledDataConfig
from rlhf.data.columns.names import ColumnRoles, how_to_ignore
from rlhf.data.mixture import Mixture, SourceDataset, T
from rlhf.data.prompt_format import placeholder_names
from rlhf.data.splits import EvalRows, RowFormat, load_splits, report_dropped, warn_of_rows
from rlhf.data.table import Table
from rlhf.types import Messages, Record, Row

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase


@dataclass
class EncodedRow(Generic[T]):
    example: T | None
    drop_reason: str = ""
    """Reads on from "3 rows". Empty for a row that is kept."""
    warnings: list[str] = field(default_factory=list)
    """Each names the kind of row, as in "Rows that lose their end"."""
    repeats_prompt: bool = False
    """All its answers start with its prompt."""


@dataclass(eq=False)
class SupervisedData(ABC, Generic[T]):
    config: LabelledDataConfig
    tokenizer: "PreTrainedTokenizerBase"
    _: KW_ONLY
    max_tokens: int
    seed: int
    template_kwargs: Record
    rows: InitVar[object] = None
    eval_rows: InitVar[EvalRows | None] = None

    def __post_init__(self, rows: object, eval_rows: EvalRows | None) -> None:
        self.longest = 0
        self._limit = f"{self.max_tokens} tokens, the limit from data.max_tokens and the model's context"
        row_format = RowFormat(self._roles(), self._dataset, placeholder_names(self.config.prompt_template or ""))
        train, held_out = load_splits(self.config, row_format, rows, eval_rows)
        self.train = Mixture(train, self.seed, self.config.shuffle)
        self.eval = Mixture(held_out, 0, self.config.shuffle) if held_out else None

    @property
    @abstractmethod
    def renderer(self) -> Renderer: ...

    @abstractmethod
    def _roles(self) -> Mapping[str, Sequence[str]]:
        """The usual names of each role's column."""

    @abstractmethod
    def _dataset(self, table: Table, found: ColumnRoles) -> SourceDataset[T]:
        """Chooses the table's columns, and scans it."""

    @abstractmethod
    def _note_lengths(self, example: T) -> None: ...

    def _scan(
        self, table: Table, found: ColumnRoles, encode: Callable[[Row], EncodedRow[T]], asked: Callable[[Row], Messages]
    ) -> SourceDataset[T]:
        """No tokens are kept: a row is encoded again when it is drawn."""
        self.renderer.doubt = table.doubt
        kept, repeating = [], []
        unusable, warned = defaultdict(list), defaultdict(list)
        for index, row in enumerate(table):
            with table.naming_row(index):
                encoded = encode(row)
            if encoded.example is not None:
                self._note_lengths(encoded.example)
            if encoded.drop_reason:
                unusable[encoded.drop_reason].append(index)
                continue
            kept.append(index)
            for warning in encoded.warnings:
                warned[warning].append(index)
            if encoded.repeats_prompt:
                repeating.append(index)

        dropped = report_dropped(table, unusable)
        for warning, rows in warned.items():
            warn_of_rows(table, warning, rows)
        if len(repeating) > len(kept) / 2:
            _doubt_repeated_prompt(table, found, repeating[0])
        return SourceDataset(table, lambda index: cast(T, encode(table[index]).example), asked, np.array(kept), dropped)


def _doubt_repeated_prompt(table: Table, found: ColumnRoles, index: int) -> None:
    column = found["prompt"]
    if column and "prompt" not in found.named:
        whole = how_to_ignore(column) if found["chosen"] else "take the prompt off them."
        table.doubt(
            f"{table.where(index)}: the answers start with their prompt, as in most rows, so it would be read "
            f"twice. If they are whole texts, {whole} If they do repeat it, set 'data.prompt_column={column}'."
        )
