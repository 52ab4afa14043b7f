"""The part of `migrations` that reads data as format 1 did. It is apart because it is slow to import."""

import copy
import functools
import logging
from collections.abc import Collection
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

import numpy as np

from rlhf.chat.messages import Content, as_paragraphs, follows, has_started_reply
from rlhf.chat.turns import common_length
from rlhf.data.columns.names import CONVERSATION_COLUMNS, ColumnRoles, cell, plain_name, prompt_key, text_or_messages
from rlhf.data.mixture import SourceDataset, T
from rlhf.data.preferences import shared_start
from rlhf.data.prompt_format import PromptTemplate, as_text, placeholder_names
from rlhf.data.readers.files import read_lines, suffix_of
from rlhf.data.readers.sources import read_table
from rlhf.data.readers.text import EncodingError, TextFile
from rlhf.data.reward_model import Pair
from rlhf.data.splits import SourceLoader, last_held_out_key
from rlhf.data.table import Table
from rlhf.errors import UserError
from rlhf.literals import as_list, is_blank, parse_literal
from rlhf.types import Record, Row

logger = logging.getLogger(__name__)

_CONTENT_ROLES = ("prompt", "messages", "completion", "chosen", "rejected")
_MARK_FIELDS = ("weight", "loss_weight", "loss", "loss_mask", "step_loss_mask", "train", "training", "trainable")


def warn_of_old_run(problem: str) -> None:
    logger.warning("The run goes on as it began, despite this: %s", problem)


@dataclass(frozen=True, kw_only=True)
class _Format1Examples(SourceDataset[T]):
    counted: np.ndarray
    """The rows that format 1 counted for its fingerprint and `data.holdout`. Some of them were never drawn."""
    counted_keys: np.ndarray
    stored: Table
    """The file as format 1 knew it again."""

    def identity(self) -> bytes:
        is_known_by_all_lines = self.stored.kind == "lines" and self.table.kind != "lines"
        return self.stored.identity(np.arange(len(self.stored)) if is_known_by_all_lines else self.counted)

    def select_counted(self, mask: np.ndarray) -> Self:
        chosen = self.select(np.isin(self.rows, self.counted[mask]))
        return replace(chosen, counted=self.counted[mask], counted_keys=self.counted_keys[mask])


class Format1Loader(SourceLoader[T]):
    """Format 1 guessed where it was in doubt, and chose held-out rows by their cells as they were stored."""

    def read(self, name: str, opened: object, expected: Collection[str], encoding: str | None) -> Table:
        warn = functools.cache(warn_of_old_run)
        try:
            table = read_table(name, opened, expected, encoding, warn)
        except EncodingError:
            encoding = encoding or "cp1252"
            table = read_table(name, opened, expected, encoding, warn)
            warn(f"{name} is not Unicode, and is read as Windows-1252.")
        table.doubt = warn
        self._stored = table
        if isinstance(opened, Path) and suffix_of(opened) == ".txt":
            self._stored = read_lines(TextFile(opened, encoding))
        elif isinstance(opened, Path) and suffix_of(opened) in (".parquet", ".arrow"):  # With `Json` values as text.
            from rlhf.data.readers.arrow import stored_rows

            self._stored = Table(name, enumerate(stored_rows(opened)[1]))
        return table

    def prepare(self, table: Table, found: ColumnRoles) -> SourceDataset[T]:
        examples = super().prepare(table, found)
        if "chosen" in found:
            examples = _with_pairs_that_lack_a_prompt(examples, found)
        counted = np.union1d(examples.rows, self._usable_when_bare(examples, found)).astype(int)
        keys = self._keys(table, found, counted) if self.data.holdout else np.zeros(len(counted))
        return _Format1Examples(**vars(examples), counted=counted, counted_keys=keys, stored=self._stored)

    def split(self, parts: list[Any], holdout: float) -> list[tuple[SourceDataset[T], SourceDataset[T]]]:
        last = last_held_out_key(np.concatenate([part.counted_keys for part in parts]), holdout)
        is_held_out = [part.counted_keys <= last for part in parts]
        pairs = zip(parts, is_held_out, strict=True)
        return [(part.select_counted(~mask), part.select_counted(mask)) for part, mask in pairs]

    def _usable_when_bare(self, examples: SourceDataset[T], found: ColumnRoles) -> np.ndarray:
        """The dropped prompts or demonstrations that could be used without their marks and context columns."""
        table = examples.table
        dropped = np.setdiff1d(np.arange(len(table)), examples.rows)
        if "chosen" in found or not len(dropped):
            return dropped[:0]
        rows = [dict.fromkeys(table.columns) | table[index] for index in dropped]
        for row in rows:
            for column in filter(row.__contains__, map(str, (found.get("messages"), found.get("completion")))):
                if isinstance(text_or_messages(table, row, column), list):
                    row[column] = [_without_marks(item) for item in _stored_items(row[column])]
        bare_table, bare_columns = Table(table.name, enumerate(rows)), copy.copy(found)
        bare_table.doubt, bare_columns.not_ignored = lambda problem: None, []
        disabled = logging.root.manager.disable
        logging.disable(logging.WARNING)  # These rows have been reported.
        try:
            return dropped[self.scan(bare_table, bare_columns).rows]
        except UserError:  # None of them is left.
            return dropped[:0]
        finally:
            logging.disable(disabled)

    def _keys(self, table: Table, found: ColumnRoles, rows: np.ndarray) -> np.ndarray:
        text = self.data.prompt_template
        template = PromptTemplate(text, table, found["prompt"] or found.get("messages") or "prompt") if text else None
        has_prompts = bool(found["prompt"] or (text and "prompt" not in placeholder_names(text)))
        keys = []
        for row in map(table.__getitem__, rows):
            cells = {role: cell(row, column) for role, column in found.items()}
            read = {role: text_or_messages(table, row, found.get(role)) for role in _CONTENT_ROLES}
            if found.get("chosen"):
                asked = _stored_start_of_pair(cells, read, has_prompts, bool(template and template.other_columns))
            else:
                asked = _stored_prompt(found, cells, read)
            texts = [_stored_text(asked), *(template.other_values(row) if template else ())]
            keys.append(prompt_key("\n".join(map(str.strip, texts))))
        return np.array(keys)


def _with_pairs_that_lack_a_prompt(examples: SourceDataset[T], found: ColumnRoles) -> SourceDataset[T]:
    """`rlhf rm` scored them behind an empty question."""
    kept = []
    for index in np.setdiff1d(np.arange(len(examples.table)), examples.rows).tolist():
        row = examples.table[index]
        if all(text_or_messages(examples.table, row, found[side]) for side in ("chosen", "rejected")):
            pair = examples.build(index)
            if isinstance(pair, Pair) and pair.ids[0] != pair.ids[1]:
                kept.append(index)
    return replace(examples, rows=np.union1d(examples.rows, kept).astype(int), dropped=examples.dropped - len(kept))


def _without_marks(message: Record) -> Record:
    return {field: value for field, value in message.items() if field not in _MARK_FIELDS}


def _stored_prompt(found: ColumnRoles, cells: Row, read: dict[str, Content]) -> object:
    """The cell, or the first messages of one, by which a row that is no pair was held out."""
    prompt = cells["prompt"]
    if "answer" in found:  # A prompt of `rlhf train`.
        is_whole = plain_name(found["prompt"] or "") in CONVERSATION_COLUMNS and isinstance(prompt, list | dict)
        has_reply = is_whole and read["prompt"] and read["prompt"][-1]["role"] == "assistant"  # type: ignore[index]
        return _stored_items(prompt)[:-1] if has_reply else prompt
    if found.get("messages"):
        return _stored_items(cells["messages"])[:-1]
    if isinstance(read["completion"], list) and not follows(read["prompt"], read["completion"]):
        return _stored_items(cells["completion"])[:-1]
    if "chosen" in found and isinstance(read["prompt"], list):  # A labelled answer.
        return _stored_items(prompt) if found["completion"] else _stored_items(prompt)[:-1]
    return prompt


def _stored_start_of_pair(cells: Row, read: dict[str, Content], has_prompts: bool, is_made_by_template: bool) -> object:
    prompt, chosen, rejected = cells["prompt"], cells["chosen"], cells["rejected"]
    is_text = not isinstance(chosen, list | dict)
    if is_text and not has_prompts:
        prompt = shared_start(str(chosen), str(rejected))
    if isinstance(read["chosen"], str):
        if isinstance(prompt, list) and has_started_reply(read["prompt"]):
            prompt = prompt[:-1]
    elif not is_text and not (has_prompts and follows(read["prompt"], read["chosen"])):
        items = _stored_items(chosen)
        prompt = items[: common_length(items[:-1], _stored_items(rejected)[:-1])]
    has_no_prompt = prompt == [] or (is_blank(prompt) and not is_made_by_template)
    return as_paragraphs(read["chosen"]) if has_no_prompt else prompt


def _stored_items(value: object) -> list[Any]:
    return as_list(parse_literal(value))


def _stored_text(asked: object) -> str:
    if not isinstance(asked, list | dict):
        return as_text(asked)
    texts = []
    for item in _stored_items(asked):
        role, content = (item["role"], item.get("content")) if item.get("role") else (item["from"], item.get("value"))
        if role.lower() != "system":
            texts.append(_stored_content(item.get("refusal") if content is None else content).strip())
    return "\n".join(texts)


def _stored_content(content: Any) -> str:
    parts = as_list(content)
    if all(isinstance(part, dict) and ("text" in part or "thinking" in part) for part in parts):
        return "".join(part.get("text") or "" for part in parts)
    return as_text(content)
