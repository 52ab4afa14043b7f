"""The prompts of `rlhf train` and `rlhf eval`."""

import logging
from array import array
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from rlhf.config.data import DataConfig
from rlhf.data.columns import cell, is_blank, missing_column, plain_name
from rlhf.data.framing import Framing, table_template
from rlhf.data.lengths import LengthFilter
from rlhf.data.messages import as_messages
from rlhf.data.mixture import Examples, Mixture
from rlhf.data.rendering import Renderer, opening
from rlhf.data.splits import Found, RowFormat, load_splits, report_dropped
from rlhf.data.table import Row, Table
from rlhf.data.template import placeholder_names
from rlhf.errors import UserError
from rlhf.types import Messages, Prompt

logger = logging.getLogger(__name__)

CONVERSATION_COLUMNS = ("messages", "conversations", "conversation")
PROMPT_COLUMNS = (
    *("prompt", "question", "problem", "instruction", "query", "input", "prompts", "questions"),
    *(*CONVERSATION_COLUMNS, "text"),
)
ANSWER_COLUMNS = (
    *("answer", "reward_model.ground_truth", "ground_truth", "final_answer", "expected_answer", "correct_answer"),
    *("answers", "solution", "target", "reference", "expected", "label", "completion", "response", "output"),
)


class PromptSet(Mixture[Prompt]):
    def __init__(self, parts: Sequence[Examples[Prompt]], seed: int, shuffle: bool) -> None:
        super().__init__(parts, seed, shuffle)
        self.columns = list(dict.fromkeys(column for part in parts for column in part.columns))

    def __getitem__(self, index: int) -> Prompt:
        """Every prompt has every column: None where its own source lacks one."""
        prompt = super().__getitem__(index)
        return replace(prompt, columns=dict.fromkeys(self.columns) | prompt.columns)


@dataclass(frozen=True)
class PromptData:
    train: PromptSet | None
    eval: PromptSet | None


def load_prompts(
    data: DataConfig, tokenizer: Any, *, max_tokens: int, seed: int, template_kwargs: dict[str, Any], rows: Any = None
) -> PromptData:
    """Reads and checks every row. `rows` is a `Dataset` or a list that stands in for `data.train`."""
    renderer = Renderer(tokenizer, template_kwargs)
    chat = renderer.uses_chat(data.chat)
    row_format = RowFormat(
        roles={"prompt": PROMPT_COLUMNS, "answer": ANSWER_COLUMNS},
        prepare=lambda table, found: _TablePrompts(table, found, data, renderer, chat).usable(max_tokens),
        other_names=placeholder_names(data.prompt_template or ""),
    )
    train, held_out = load_splits(data, row_format, rows)
    _point_out_mismatches(train, held_out)
    return PromptData(
        train=PromptSet(train, seed, data.shuffle) if train else None,
        eval=PromptSet(held_out, 0, data.shuffle) if held_out else None,  # Every seed is evaluated alike.
    )


def _point_out_mismatches(train: list[Examples[Prompt]], held_out: list[Examples[Prompt]]) -> None:
    """Rewards are written with one source in mind, and may fail on another or misread it without a word."""
    parts = [part for part in (*train, *held_out) if len(part.rows)]
    names = {isinstance(part.build(int(part.rows[0])).raw, str): part.table.name for part in parts}
    if len(names) > 1:
        logger.warning(
            "%s has text prompts and %s has messages, and a reward function gets each row in its own form. "
            "reward.<name>.input=text or messages gives it one form.",
            *(names[True], names[False]),
        )
    if any("answer" in part.columns for part in train):
        for name in dict.fromkeys(part.table.name for part in parts if "answer" not in part.columns):
            logger.warning("%s has no answer column, so a reward that needs one cannot score its rows.", name)


class _TablePrompts:
    """Turns the rows of one table into prompts."""

    def __init__(self, table: Table, found: Found, data: DataConfig, renderer: Renderer, chat: bool) -> None:
        self._table, self._renderer = table, renderer
        self._column, self._answer_column = found["prompt"], found["answer"]
        self._framing = Framing(table_template(data.prompt_template, table, self._column), data.system_prompt, chat)
        if not self._framing.template and not self._column:
            raise missing_column(table, "prompt")
        self._whole_conversations = plain_name(self._column or "") in CONVERSATION_COLUMNS
        # A reward function can name a column as the file does, or in lower case with underscores.
        others = [column for column in table.columns if column != self._column]
        self._passed = {"_".join(column.lower().split()): column for column in others} | {c: c for c in others}
        if self._answer_column:
            self._passed["answer"] = self._answer_column

    def build(self, index: int) -> Prompt:
        row = self._table[index]
        raw, reply = self._raw(row)
        content = self._framing.apply(raw, row)
        text, ids = self._renderer.prompt(content)
        columns = {name: cell(row, column) for name, column in self._passed.items()}
        if self._whole_conversations:
            columns.setdefault("answer", reply)
        if not raw and self._framing.template:
            raw = self._framing.template.fill(row, "")
        return Prompt(raw, content, text, ids, columns, opening(content, text))

    def usable(self, max_tokens: int) -> Examples[Prompt]:
        keys, empty, unanswered = array("q"), array("q"), array("q")
        lengths = LengthFilter(self._renderer, max_tokens)
        for index, row in enumerate(self._table):
            try:
                raw = self._raw(row)[0]
                if content := self._framing.apply(raw, row):
                    lengths.add(index, content)
            except UserError as error:
                raise UserError(f"{self._table.where(index)}: {error}") from None
            keys.append(self._framing.key(raw, row))
            if not content:
                empty.append(index)
            elif self._answer_column and is_blank(cell(row, self._answer_column)):
                unanswered.append(index)
        if unanswered:
            first = self._table.where(unanswered[0])
            logger.warning("Rows with nothing in %r: %d (first: %s).", self._answer_column, len(unanswered), first)
        too_long = lengths.too_long()
        limit = f"have over {max_tokens} tokens, the limit from data.max_prompt_tokens and rollout.max_new_tokens"
        dropped = report_dropped(self._table, {"have an empty prompt": empty, limit: too_long})
        rows = np.delete(np.arange(len(self._table)), [*empty, *too_long])
        columns = [*self._passed, "answer"] if self._whole_conversations else list(self._passed)
        return Examples(self._table, self.build, rows, np.asarray(keys)[rows], dropped, columns)

    def _raw(self, row: Row) -> tuple[str | Messages, str | None]:
        """The prompt, and the last reply if the column holds whole conversations."""
        value = cell(row, self._column) if self._column else None
        if is_blank(value):
            return "", None
        if isinstance(value, str):
            return value, None
        messages = as_messages(value)
        if self._whole_conversations and messages and messages[-1]["role"] == "assistant":
            return messages[:-1], messages[-1]["content"]
        return messages, None
