"""Preference data: a chosen and a rejected answer, or a single one with a label, and `rlhf dpo`'s tokens for them."""

import logging
import re
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING

import numpy as np

from rlhf.chat.messages import Content, as_paragraphs, as_question, as_reply, follows, has_started_reply
from rlhf.chat.turns import EncodedTurn, common_length
from rlhf.config.schema.data import PreferencesConfig
from rlhf.data.columns.labels import read_label
from rlhf.data.columns.names import (
    ColumnRoles,
    cell,
    find_column,
    how_to_ignore,
    missing_column,
    plain_name,
    prompt_key,
    text_or_messages,
)
from rlhf.data.columns.unread import require_all_read
from rlhf.data.lengths import ClippingRenderer
from rlhf.data.mixture import Mixture, SourceDataset
from rlhf.data.prompt_format import PromptFormat, placeholder_names, split_started_reply, without_answer
from rlhf.data.prompts import CONVERSATION_COLUMNS, PROMPT_COLUMNS
from rlhf.data.sft import SFT_ROLES, Demonstration, as_finished, label
from rlhf.data.splits import EvalRows, RowFormat, load_splits, report_dropped
from rlhf.data.table import Table
from rlhf.errors import UserError
from rlhf.types import Messages, Record, Row

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

    pass


LABELLED_ROLES = {
    "completion": [name for name in SFT_ROLES["completion"] if name != "chosen"],
    "label": ("label", "kto_tag", "desirable"),
}

logger = logging.getLogger(__name__)

PAIR_ROLES = {
    "prompt": [name for name in PROMPT_COLUMNS if name != "text"],
    "chosen": ("chosen", "chosen_response", "response_chosen", "preferred", "preferred_output", "winner"),
    "rejected": (
        *("rejected", "rejected_response", "response_rejected", "dispreferred", "non_preferred_output", "loser"),
        "rejected_messages",
    ),
}


@dataclass(frozen=True)
class PairParts:
    """A row, split where its answers part."""

    prompt: Content
    chosen: Content
    rejected: Content


def choose_pair_columns(table: Table, found: ColumnRoles) -> None:
    """ms-swift has a rejected answer beside an ordinary demonstration, whose answer is then the chosen one."""
    if found["prompt"] in found.ignored and "prompt" not in found.named:
        found["prompt"] = None
    if found["chosen"] or not found["rejected"]:
        return
    if completion := find_column(table, "chosen", ("response", "completion", "output")):
        found["chosen"] = completion
    elif conversations := find_column(table, "chosen", CONVERSATION_COLUMNS):
        found.update(chosen=conversations, prompt=None)


class PairReader:
    def __init__(self, table: Table, found: ColumnRoles, prompt_template: str | None) -> None:
        self._table = table
        self._found = found
        self._columns = [found[role] for role in PAIR_ROLES]
        self._chosen_is_conversation = plain_name(found["chosen"] or "") in CONVERSATION_COLUMNS
        self.prompt_column = found["prompt"]
        names_other_columns = bool(prompt_template) and "prompt" not in placeholder_names(prompt_template or "")
        self.template_makes_prompts = names_other_columns and not self.prompt_column
        self.has_prompts = bool(self.prompt_column) or self.template_makes_prompts

    def require_all_read(self, framing: PromptFormat) -> None:
        start = self.first_prompt()
        has_speakers = start.endswith("Assistant:") if isinstance(start, str) else bool(start)
        lacks_prompts = not self.has_prompts and not has_speakers
        require_all_read(self._table, self._found, framing.columns, lacks_prompts=lacks_prompts)

    def reads_transcripts(self) -> bool:
        """Whole transcripts as text are formatted already, and need no chat template."""
        return not self.has_prompts and isinstance(self.first_prompt(), str)

    def first_prompt(self) -> Content:
        for index, row in enumerate(self._table):
            with self._table.naming_row(index):
                parts = self.read(row)
            if parts:
                return parts.prompt
        return ""

    def read(self, row: Row) -> PairParts | None:
        """None if an answer is missing."""
        prompt, chosen, rejected = (text_or_messages(self._table, row, column) for column in self._columns)
        if not chosen or not rejected:
            return None
        if self._chosen_is_conversation and isinstance(chosen, list) and follows(chosen[:-1], as_reply(rejected)):
            if chosen[-1]["role"] != "assistant":
                raise UserError("the conversation does not end with the chosen answer. Set data.chosen_column.")
            return PairParts(chosen[:-1], chosen[-1:], as_reply(rejected))
        prompt = without_answer(prompt, [chosen, rejected])

        if isinstance(chosen, str) and isinstance(rejected, str):
            if not self.has_prompts:
                start = shared_start(chosen, rejected)
                return PairParts(start, chosen[len(start) :], rejected[len(start) :])
            if has_started_reply(prompt):
                self._require_meant_as_start()
            prompt, started = split_started_reply(prompt)
            return PairParts(prompt, started + chosen, started + rejected)
        if isinstance(chosen, str) or isinstance(rejected, str):
            raise UserError("one answer is text and the other is messages. Give both in one form.")
        if self.has_prompts and follows(prompt, chosen):
            return PairParts(prompt, chosen, rejected)
        shared = common_length(chosen[:-1], rejected[:-1])  # Whole conversations make a prompt column redundant.
        return PairParts(chosen[:shared], chosen[shared:], rejected[shared:])

    def _require_meant_as_start(self) -> None:
        if plain_name(self.prompt_column or "") in CONVERSATION_COLUMNS and "prompt" not in self._found.named:
            self._table.doubt(
                f"{self.prompt_column!r} ends with a reply that is neither of the answers. Remove it, or if both go on "
                f"from it, set data.prompt_column={self.prompt_column}."
            )


@dataclass(frozen=True)
class Answer:
    text: str
    sequences: Demonstration
    """Its tokens behind its prompt's. Of an answer with several turns, only the assistant's are targets."""
    is_chosen: bool
    """Or, if it stands alone, desirable."""

    @property
    def length(self) -> int:
        return sum(len(sequence.targets) for sequence in self.sequences)


@dataclass(frozen=True)
class Preference:
    prompt: Content
    answers: tuple[Answer, ...]
    """A chosen and then a rejected one, or a single one."""
    was_cut: bool
    key: int


@dataclass(frozen=True)
class _Texts:
    """A row before it is tokenised."""

    prompt: Content
    answers: list[tuple[Content, bool]]


Reader = Callable[[Row], _Texts | None]


class DPOData:
    def __init__(
        self,
        data: PreferencesConfig,
        tokenizer: "PreTrainedTokenizerBase",
        *,
        takes_labels: bool,
        max_tokens: int,
        seed: int,
        template_kwargs: Record,
        rows: object = None,
        eval_rows: EvalRows | None = None,
    ) -> None:
        """Reads and checks every row. Without `takes_labels`, every row is a pair."""
        self._data, self._takes_labels = data, takes_labels
        self.renderer = ClippingRenderer(tokenizer, template_kwargs, data, max_tokens)
        self.max_tokens = max_tokens
        self.longest = self.longest_prompt = self.longest_answer = self.longest_row = 0
        self.longest_packed_row = 0
        """With a pair's prompt counted once."""
        roles = PAIR_ROLES | LABELLED_ROLES if takes_labels else PAIR_ROLES
        row_format = RowFormat(roles, self._examples, placeholder_names(data.prompt_template or ""))
        train, held_out = load_splits(data, row_format, rows, eval_rows)
        self.train = Mixture(train, seed, data.shuffle)
        self.eval = Mixture(held_out, 0, data.shuffle) if held_out else None
        self.stop_ids = sorted(self.renderer.turns.stop_ids)

    def _examples(self, table: Table, found: ColumnRoles) -> SourceDataset[Preference]:
        _choose_columns(table, found, self._takes_labels)
        self.renderer.doubt = table.doubt
        chat = self.renderer.uses_chat(self._data.chat)
        read: Reader = partial(_read_labelled, table, found)
        if found["chosen"]:
            reader = PairReader(table, found, self._data.prompt_template)
            read = partial(_read_pair, reader)
            chat = chat and not (self._data.chat == "auto" and reader.reads_transcripts())
        framing = PromptFormat.for_table(
            table,
            found["prompt"] or "prompt",  # The template calls a transcript's shared start {prompt}.
            found.spare,
            prompt_template=self._data.prompt_template,
            system_prompt=self._data.system_prompt,
            chat=chat,
        )
        if found["chosen"]:
            reader.require_all_read(framing)
        else:
            require_all_read(table, found, framing.columns, lacks_prompts=not found["prompt"] and not framing.template)

        def build(index: int) -> Preference | None:
            row = table[index]
            texts = read(row)
            return self._preference(texts, framing, row) if texts else None

        def asked(index: int) -> Messages:
            row = table[index]
            texts = read(row)
            assert texts
            return framing.asked(texts.prompt, row)

        return self._checked_rows(table, found, build, asked)

    def _checked_rows(
        self,
        table: Table,
        found: ColumnRoles,
        build: Callable[[int], Preference | None],
        asked: Callable[[int], Messages],
    ) -> SourceDataset[Preference]:
        lacks = "an answer" if found["chosen"] else "an answer or a label"
        rows, cut, repeating = [], [], []
        unusable: dict[str, list[int]] = defaultdict(list)
        for index in range(len(table)):
            with table.naming_row(index):
                preference = build(index)
            reason = self._reason_to_drop(preference) if preference else f"lack {lacks}"
            if reason or not preference:
                unusable[reason].append(index)
                continue
            rows.append(index)
            self._note_lengths(preference)
            if preference.was_cut:
                cut.append(index)
            if repeats_prompt(preference.prompt, [answer.text for answer in preference.answers]):
                repeating.append(index)

        dropped = report_dropped(table, unusable)
        warn_of_rows(table, cut, f"Rows with an answer that loses its end at {self._limit}")
        require_prompt_once(table, found, repeating, len(rows))

        def build_usable(index: int) -> Preference:
            preference = build(index)
            assert preference
            return preference

        return SourceDataset(table, build_usable, asked, np.array(rows), dropped)

    @property
    def _limit(self) -> str:
        return f"{self.max_tokens} tokens, the limit from data.max_tokens and the model's context"

    def _reason_to_drop(self, preference: Preference) -> str:
        """Empty for a row that says something."""
        first, *others = preference.answers
        if not all(answer.sequences for answer in preference.answers):
            if preference.was_cut:
                return f"have no answer within {self._limit}"
            return "have no prompt (data.prompt_column names its column), or no turn of the assistant to learn"
        if others and first.sequences == others[0].sequences:
            differed = preference.was_cut and first.text != others[0].text
            return f"are equal once cut to {self._limit}" if differed else "have equal answers"
        return ""

    def _note_lengths(self, preference: Preference) -> None:
        sequences = [sequence for answer in preference.answers for sequence in answer.sequences]
        tokens = sum(len(sequence.ids) for sequence in sequences)
        repeated = sum(answer.sequences[0].prompt_length for answer in preference.answers[1:])
        self.longest_row = max(self.longest_row, tokens)
        self.longest_packed_row = max(self.longest_packed_row, tokens - repeated)
        for sequence in sequences:
            self.longest = max(self.longest, len(sequence.ids))
            self.longest_prompt = max(self.longest_prompt, sequence.prompt_length)
            self.longest_answer = max(self.longest_answer, len(sequence.ids) - sequence.prompt_length)

    def _preference(self, texts: _Texts, framing: PromptFormat, row: Row) -> Preference:
        raw = framing.context.with_input(texts.prompt, row)
        prompt = raw if raw == [] else framing.apply(raw, row)
        answers, was_cut = [], False
        for content, is_chosen in texts.answers:
            turns = self._turns(prompt, content) if prompt else []
            turns = as_finished(turns, row.get("chosen_finish_reason" if is_chosen else "rejected_finish_reason"))
            was_cut |= any(len(turn.prompt) + len(turn.reply) > self.max_tokens for turn in turns)
            answers.append(Answer(as_paragraphs(content), label(turns, self.max_tokens), is_chosen))
        return Preference(raw, tuple(answers), was_cut, prompt_key(framing.asked(texts.prompt, row)))

    def _turns(self, prompt: Content, answer: Content) -> list[EncodedTurn]:
        """As `rlhf sft` would learn them."""
        if isinstance(answer, str) and isinstance(prompt, str):
            return [self.renderer.turns.continuation(prompt, as_reply((self._data.separator or "") + answer)[0])]
        if isinstance(answer, str) and split_started_reply(prompt)[1]:
            return [self.renderer.turns.continuation(prompt, as_reply(answer)[0])]
        question = as_question(prompt)
        return self.renderer.learned_turns([*question, *as_reply(answer)], len(question), self._data.history)


def _choose_columns(table: Table, found: ColumnRoles, takes_labels: bool) -> None:
    """Leaves in `found` the columns of pairs, or those of labelled answers. Pairs win unless the user names others."""
    if not found.get("label"):
        choose_pair_columns(table, found)
    is_paired = bool(found["chosen"] and found["rejected"]) and not found.named & LABELLED_ROLES.keys()
    if is_paired:
        found.update(completion=None, label=None)
    elif bool(found["chosen"]) != bool(found["rejected"]) and not found.get("label"):
        raise missing_column(table, "rejected" if found["chosen"] else "chosen")
    elif not takes_labels:
        if find_column(table, "label", LABELLED_ROLES["label"]):
            raise UserError(
                f"{table.name} has a label column and no pairs. For single answers with a label, add dpo.loss=kto. "
                "For pairs, name their columns with data.chosen_column and data.rejected_column."
            )
        raise missing_column(table, "chosen")
    elif not found["label"]:
        raise missing_column(table, "label")
    elif not found["prompt"] and not found["completion"]:
        raise missing_column(table, "completion")
    else:
        found.update(chosen=None, rejected=None)


def _read_pair(reader: PairReader, row: Row) -> _Texts | None:
    parts = reader.read(row)
    if parts is None:
        return None
    return _Texts(parts.prompt, [(parts.chosen, True), (parts.rejected, False)])


def _read_labelled(table: Table, found: ColumnRoles, row: Row) -> _Texts | None:
    """In a whole conversation, the label is about the last message."""
    is_desirable = read_label(cell(row, found["label"]), found["label"] or "")
    prompt, answer = (text_or_messages(table, row, found[role]) for role in ("prompt", "completion"))
    if not found["completion"]:
        if prompt and isinstance(prompt, str):
            raise missing_column(table, "completion")
        prompt, answer = prompt[:-1], prompt[-1:]
    elif answer and isinstance(answer, list) and not follows(prompt, answer):
        prompt, answer = answer[:-1], answer[-1:]
    else:
        prompt = without_answer(prompt, [answer])
    return _Texts(prompt, [(answer, is_desirable)]) if answer and is_desirable is not None else None


def require_prompt_once(table: Table, found: ColumnRoles, repeating: list[int], rows: int) -> None:
    """`repeating` are the rows whose answers all start with their prompt."""
    column = found["prompt"]
    if column and len(repeating) > rows / 2 and "prompt" not in found.named:
        whole = how_to_ignore(column) if found["chosen"] else "take the prompt off them."
        table.doubt(
            f"{table.where(repeating[0])}: the answers start with their prompt, as in most rows, so it would be read "
            f"twice. If they are whole texts, {whole} If they do repeat it, set 'data.prompt_column={column}'."
        )


def warn_of_rows(table: Table, rows: list[int], what: str, advice: str = "") -> None:
    if rows:
        logger.warning("%s", f"{what}: {len(rows)} (first: {table.where(rows[0])}). {advice}".rstrip())


def repeats_prompt(prompt: Content, answers: Sequence[str]) -> bool:
    text = as_paragraphs(prompt).strip()
    return bool(text) and all(answer.lstrip().startswith(text) for answer in answers)


def shared_start(chosen: str, rejected: str) -> str:
    """Answers often open alike, so the prompt ends at the last speaker's name if there is one, and else at a word."""
    shared = chosen[: common_length(chosen, rejected)]
    speaker_ends = [match.end() for match in re.finditer(r"\nAssistant:", shared)]
    word_ends = [match.start() for match in re.finditer(r"\s+", shared)]
    return shared[: max(speaker_ends or word_ends, default=0)]
