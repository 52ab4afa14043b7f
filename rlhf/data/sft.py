"""The data of `rlhf sft`: prompts with their completions, or whole conversations."""

import logging
from collections import defaultdict
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import numpy as np

from rlhf.chat.dialects import REASONING_FIELDS
from rlhf.chat.messages import Content, as_question, as_reply, follows
from rlhf.chat.turns import EncodedTurn, History
from rlhf.config.schema.data import DemonstrationsConfig
from rlhf.data.columns.labels import RowMarks
from rlhf.data.columns.names import ColumnRoles, cell, missing_column, plain_name, quoted, text_or_messages
from rlhf.data.columns.unread import require_all_read
from rlhf.data.lengths import ClippingRenderer
from rlhf.data.mixture import Mixture, SourceDataset
from rlhf.data.prompt_format import PromptFormat, placeholder_names, split_started_reply, without_answer
from rlhf.data.prompts import CONVERSATION_COLUMNS, PROMPT_COLUMNS
from rlhf.data.splits import EvalRows, RowFormat, load_splits, report_dropped
from rlhf.data.table import Table
from rlhf.errors import UserError
from rlhf.literals import is_blank
from rlhf.types import Messages, Record, Row

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

logger = logging.getLogger(__name__)

SFT_ROLES = {
    "prompt": [name for name in PROMPT_COLUMNS if name not in CONVERSATION_COLUMNS],
    "completion": ("completion", "response", "output", "solution", "answer", "target", "reply", "chosen"),
    "messages": CONVERSATION_COLUMNS,
    "label": (),
}


@dataclass
class LabelledSequence:
    """Tokens to feed, of which the positions `read` are to predict `targets`."""

    ids: list[int]
    prompt_length: int
    read: list[int] = field(default_factory=list)
    targets: list[int] = field(default_factory=list)


Demonstration = list[LabelledSequence]
"""One sequence, unless the chat template writes a turn differently once it is in the past."""


class SFTData:
    def __init__(
        self,
        data: DemonstrationsConfig,
        tokenizer: "PreTrainedTokenizerBase",
        *,
        max_tokens: int,
        seed: int,
        template_kwargs: Record,
        rows: object = None,
        eval_rows: EvalRows | None = None,
    ) -> None:
        """Reads and checks every row."""
        self.renderer = ClippingRenderer(tokenizer, template_kwargs, data, max_tokens)
        self._data = data
        self._max_tokens = max_tokens
        self._chat = self.renderer.uses_chat(data.chat)
        self.longest = 0
        row_format = RowFormat(SFT_ROLES, self._examples, placeholder_names(data.prompt_template or ""))
        train, held_out = load_splits(data, row_format, rows, eval_rows)
        self.train = Mixture(train, seed, data.shuffle)
        self.eval = Mixture(held_out, 0, data.shuffle) if held_out else None
        self.stop_ids = sorted(self.renderer.turns.stop_ids)

    def _examples(self, table: Table, found: ColumnRoles) -> SourceDataset[Demonstration]:
        _choose_columns(table, found, has_template=bool(self._data.prompt_template))
        framing = PromptFormat.for_table(
            table,
            found["prompt"] or found["messages"],
            found.spare,
            prompt_template=self._data.prompt_template,
            system_prompt=self._data.system_prompt,
            chat=self._chat,
        )
        self.renderer.doubt = table.doubt
        reader = _TableDemonstrations(table, found, framing, self.renderer, self._data.history, self._max_tokens)
        examples = reader.examples()
        self.longest = max(self.longest, reader.longest)
        return examples


def _choose_columns(table: Table, found: ColumnRoles, has_template: bool) -> None:
    """Leaves in `found` only what is read: the conversations if there are any, unless completions are meant."""
    texts = [role for role in ("prompt", "completion") if found[role]]
    is_alone = len(texts) == 1 and not found["messages"] and (found["prompt"] or not has_template)
    if is_alone and _holds_messages(table, found[texts[0]]):  # Such as the `chosen` of pairs with no prompt column.
        found.update(messages=found[texts[0]], prompt=None, completion=None)
        return
    if found["messages"] and not found.named & {"prompt", "completion"}:
        may_complete = found["completion"] and "messages" not in found.named
        have_answer = _have_last_answer(table, found["messages"]) if may_complete else {True}
        if True in have_answer:
            found.update(prompt=None, completion=found["completion"] if False in have_answer else None)
            return
    found.update(prompt=found["prompt"] or found["messages"], messages=None)
    if not found["completion"]:
        raise missing_column(table, "completion")
    if not found["prompt"] and not has_template:
        raise missing_column(table, "prompt")


def _holds_messages(table: Table, column: str | None) -> bool:
    with table.naming_row(0):
        return isinstance(text_or_messages(table, table[0], column), list)


def _holds_lists(table: Table, column: str) -> bool:
    return any(isinstance(row.get(column), list | dict) and row[column] for row in table)


def _have_last_answer(table: Table, column: str) -> set[bool]:
    """Whether the conversations end with their answer, or wait for that of a completion column. Some may do each."""
    found = set()
    for index, row in enumerate(table):
        with table.naming_row(index):
            messages = text_or_messages(table, row, column)
        if isinstance(messages, list) and messages:
            found.add(messages[-1]["role"] == "assistant")
    return found


class _TableDemonstrations:
    """Turns the rows of one table into demonstrations."""

    def __init__(
        self,
        table: Table,
        found: ColumnRoles,
        framing: PromptFormat,
        renderer: ClippingRenderer,
        history: History,
        max_tokens: int,
    ) -> None:
        self._table = table
        self._prompt_column = found["prompt"]
        self._answer_column = found["messages"] or found["completion"]
        self._completion_column = found["completion"]
        self._whole_conversations = bool(found["messages"])
        self._framing = framing
        self._renderer = renderer
        self._history: History = history
        self._max_tokens = max_tokens
        in_template = framing.template.other_columns if framing.template else []
        spare = [column for column in found.spare if column not in in_template]
        self._marks = RowMarks(table, found["label"], spare)
        reasoning_names = set(map(plain_name, REASONING_FIELDS))
        named = (column for column in spare if plain_name(column) in reasoning_names)
        self._reasoning_column = next((column for column in named if not _holds_lists(table, column)), None)
        also_read = [*framing.columns, *self._marks.fully_read, *filter(None, [self._reasoning_column])]
        require_all_read(table, found, also_read, learns_by_imitation=True)
        self.longest = 0

    def build(self, index: int) -> Demonstration:
        return label(self._turns(self._table[index]), self._max_tokens)

    def asked(self, index: int) -> Messages:
        row = self._table[index]
        prompt, answer = self._read(row)
        is_conversation = isinstance(answer, list) and self._is_conversation(prompt, answer)
        return self._framing.asked(answer[:-1] if is_conversation else prompt, row)

    def examples(self) -> SourceDataset[Demonstration]:
        rows, cut = [], []
        unusable: dict[str, list[int]] = defaultdict(list)
        for index, row in enumerate(self._table):
            with self._table.naming_row(index):
                turns = self._turns(row)
                sequences = label(turns, self._max_tokens)
                if not sequences:
                    unusable[self._reason(row, turns)].append(index)
                    continue
                self.longest = max(self.longest, *(len(sequence.ids) for sequence in sequences))
                if any(len(turn.prompt) + len(turn.reply) > self._max_tokens for turn in turns):
                    cut.append(index)
                rows.append(index)
        dropped = report_dropped(self._table, unusable)
        if cut:
            first = self._table.where(cut[0])
            logger.warning("Rows that lose their end at %d tokens: %d (first: %s).", self._max_tokens, len(cut), first)
        return SourceDataset(self._table, self.build, self.asked, np.array(rows), dropped)

    def _reason(self, row: Row, turns: list[EncodedTurn]) -> str:
        """Why a row has nothing to learn."""
        if any(turn.prompt for turn in turns):
            limit = f"{self._max_tokens} tokens, the limit from data.max_tokens and the model's context"
            return f"have no answer within {limit}"
        if self._marks.exclude(row):
            return f"are marked as not to be learned by {quoted(self._marks.columns)}"
        return "have no prompt or no answer, or only turns that are marked as not to be learned"

    def _read(self, row: Row) -> tuple[Content, Content]:
        """The prompt, which is empty if the answer is a whole conversation, and the answer."""
        answer = text_or_messages(self._table, row, self._answer_column)
        if self._whole_conversations and answer and isinstance(answer, str):
            raise UserError(f"{self._answer_column!r} must be a list of messages, but is {answer!r:.60}.")
        if self._whole_conversations and isinstance(answer, list) and answer and answer[-1]["role"] != "assistant":
            completion = text_or_messages(self._table, row, self._completion_column)
            answer = [*answer, *as_reply(completion)] if completion else answer
        return without_answer(text_or_messages(self._table, row, self._prompt_column), [answer]), answer

    def _is_conversation(self, prompt: Content, answer: Messages) -> bool:
        return self._whole_conversations or not follows(prompt, answer)

    def _turns(self, row: Row) -> list[EncodedTurn]:
        """The turns to learn."""
        return as_finished(self._ended_turns(row), row.get("finish_reason"))

    def _ended_turns(self, row: Row) -> list[EncodedTurn]:
        if self._marks.exclude(row):
            return []
        framing = self._framing
        raw, answer = self._read(row)
        if not answer:
            return []
        replies = self._with_reasoning_column(as_reply(answer), row)
        if isinstance(answer, list) and self._is_conversation(raw, answer):
            conversation = framing.apply(replies, row)
            if isinstance(conversation, str):
                return []
            first = len(conversation) - len(replies)  # The turns of a history column are context only.
            has_own_system = replies[0]["role"] == "system"  # It stands before the history.
            return self._renderer.learned_turns(conversation, first + has_own_system, self._history)

        prompt = framing.apply(framing.context.with_input(raw, row), row)
        if not prompt:
            return []
        goes_on = isinstance(prompt, str) or split_started_reply(prompt)[1]
        if isinstance(answer, str) and goes_on:
            return [self._renderer.turns.continuation(prompt, replies[0])]
        question = as_question(prompt)
        return self._renderer.learned_turns([*question, *replies], len(question), self._history)

    def _with_reasoning_column(self, replies: Messages, row: Row) -> Messages:
        reasoning = cell(row, self._reasoning_column)
        last = replies[-1]
        if not isinstance(reasoning, str) or is_blank(reasoning) or "reasoning_content" in last:
            return replies
        if reasoning.strip().lower() in ("on", "off", "true", "false"):  # It says only whether the answer has any.
            return replies
        return [*replies[:-1], last | {"reasoning_content": reasoning}]


def as_finished(turns: list[EncodedTurn], finish_reason: object) -> list[EncodedTurn]:
    """An answer that `rlhf generate` cut at its limit gets no stop token, which would teach stopping there."""
    if not turns or finish_reason != "length":
        return turns
    return [*turns[:-1], EncodedTurn(turns[-1].prompt, turns[-1].reply[:-1])]


def label(turns: list[EncodedTurn], max_tokens: int) -> Demonstration:
    """Turns share a sequence for as long as each one's prompt goes on from the turn before."""
    sequences: Demonstration = []
    for turn in turns:
        room = max(max_tokens - len(turn.prompt), 0)
        reply = turn.reply[:room]
        learned = [place for place in range(len(reply)) if place not in turn.unlearned]
        if not turn.prompt or not learned:
            continue
        goes_on = bool(sequences) and turn.prompt[: len(sequences[-1].ids)] == sequences[-1].ids
        if not goes_on:
            sequences.append(LabelledSequence([], len(turn.prompt)))
        sequence = sequences[-1]
        sequence.ids = turn.prompt + reply[:-1]
        sequence.read += [len(turn.prompt) - 1 + place for place in learned]
        sequence.targets += [reply[place] for place in learned]
    return sequences
