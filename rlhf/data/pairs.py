"""The data of `rlhf rm`: a prompt with a chosen and a rejected answer, or two transcripts that start alike."""

import logging
import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from rlhf.chat.messages import Content, as_paragraphs, as_question, as_reply, follows, has_started_reply, is_marked_off
from rlhf.chat.renderer import Renderer
from rlhf.chat.turns import common_length
from rlhf.config.schema.data import PairsConfig
from rlhf.data.cells import prompt_key, text_or_messages
from rlhf.data.columns import ColumnRoles, find_column, how_to_ignore, missing_column, plain_name
from rlhf.data.framing import PromptFormat, split_started_reply, without_answer
from rlhf.data.loader import RowFormat
from rlhf.data.mixture import Mixture, SourceDataset
from rlhf.data.prompts import CONVERSATION_COLUMNS, PROMPT_COLUMNS
from rlhf.data.scoring_text import ScoringEncoder, ScoringFormat, default_separator
from rlhf.data.splits import EvalRows, load_splits, report_dropped
from rlhf.data.table import Table
from rlhf.data.template import placeholder_names
from rlhf.data.unread import require_all_read
from rlhf.errors import UserError
from rlhf.types import Messages, Record, Row

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

logger = logging.getLogger(__name__)

ROLES = {
    "prompt": [name for name in PROMPT_COLUMNS if name != "text"],
    "chosen": ("chosen", "chosen_response", "response_chosen", "preferred", "preferred_output", "winner"),
    "rejected": (
        *("rejected", "rejected_response", "response_rejected", "dispreferred", "non_preferred_output", "loser"),
        "rejected_messages",
    ),
}


@dataclass(frozen=True)
class Pair:
    """Of each two, the chosen answer's comes first."""

    prompt: Content
    answers: tuple[str, str]
    ids: tuple[list[int], list[int]]
    was_cut: bool
    key: int


@dataclass(frozen=True)
class PairParts:
    """A row, split where its answers part."""

    prompt: Content
    chosen: Content
    rejected: Content


class RewardModelData:
    def __init__(
        self,
        data: PairsConfig,
        tokenizer: "PreTrainedTokenizerBase",
        *,
        max_tokens: int,
        seed: int,
        template_kwargs: Record,
        rows: object = None,
        eval_rows: EvalRows | None = None,
    ) -> None:
        """Reads and checks every row."""
        self._data = data
        self._tokenizer = tokenizer
        self._template_kwargs = template_kwargs
        self._max_tokens = max_tokens
        self.longest = 0
        self.text: ScoringEncoder
        row_format = RowFormat(ROLES, self._examples, placeholder_names(data.prompt_template or ""))
        train, held_out = load_splits(data, row_format, rows, eval_rows)
        self.train = Mixture(train, seed, data.shuffle)
        self.eval = Mixture(held_out, 0, data.shuffle) if held_out else None

    def _examples(self, table: Table, found: ColumnRoles) -> SourceDataset[Pair]:
        choose_pair_columns(table, found)
        for role in ("chosen", "rejected"):
            if not found[role]:
                raise missing_column(table, role)
        reader = PairReader(table, found, self._data.prompt_template)
        is_first_source = not hasattr(self, "text")  # A model has one format, so the first source decides it.
        framing = PromptFormat.for_table(
            table,
            found["prompt"] or "prompt",  # The template calls a transcript's shared start {prompt}.
            found.spare,
            prompt_template=self._data.prompt_template,
            system_prompt=self._data.system_prompt,
            chat=self._uses_chat(reader) if is_first_source else self.text.format.chat,
        )
        reader.require_all_read(framing)
        if is_first_source:
            self.text = ScoringEncoder(self._tokenizer, self._format(reader, framing), self._data.ignore_columns)
        self.text.renderer.doubt = table.doubt
        return self._checked_rows(table, found, reader, framing)

    def _uses_chat(self, reader: "PairReader") -> bool:
        if self._data.chat == "auto" and reader.reads_transcripts():
            return False
        return Renderer(self._tokenizer).uses_chat(self._data.chat)

    def _format(self, reader: "PairReader", framing: PromptFormat) -> ScoringFormat:
        data = self._data
        return ScoringFormat(
            chat=framing.chat,
            max_tokens=self._max_tokens,
            separator=default_separator(reader.first_prompt()) if data.separator is None else data.separator,
            template_kwargs=self._template_kwargs,
            prompt_template=data.prompt_template,
            prompt_column=reader.prompt_column,
            system_prompt=data.system_prompt,
            context_columns=framing.context.columns,
            control_tokens=data.control_tokens,
        )

    def _checked_rows(
        self, table: Table, found: ColumnRoles, reader: "PairReader", framing: PromptFormat
    ) -> SourceDataset[Pair]:
        rows = []
        unusable: dict[str, list[int]] = defaultdict(list)
        cut, unprompted, repeating = [], [], []
        for index, row in enumerate(table):
            with table.naming_row(index):
                pair = self._pair(reader, framing, row)
            reason = self._reason_to_drop(pair)
            if reason or not pair:
                unusable[reason].append(index)
                continue
            self.longest = max(self.longest, *map(len, pair.ids))
            if pair.prompt == "" and reader.prompt_column and not framing.apply("", row):
                unusable["lack a prompt"].append(index)
                continue
            rows.append(index)
            if pair.was_cut:
                cut.append(index)
            if not pair.prompt and not reader.template_makes_prompts:
                unprompted.append(index)
            if repeats_prompt(pair.prompt, pair.answers):
                repeating.append(index)

        dropped = report_dropped(table, unusable)
        warn_of_rows(table, cut, f"Pairs that lose their start at {self._limit}")
        advice = "If a column holds it, name that with data.prompt_column."
        warn_of_rows(table, unprompted, "Pairs with no prompt, whose answers are scored alone", advice)
        require_prompt_once(table, found, repeating, len(rows))

        def build(index: int) -> Pair:
            pair = self._pair(reader, framing, table[index])
            assert pair
            return pair

        def asked(index: int) -> Messages:
            row = table[index]
            parts = reader.read(row)
            assert parts
            return framing.asked(parts.prompt, row) or as_question(parts.chosen)  # A pair may have no prompt.

        return SourceDataset(table, build, asked, np.array(rows), dropped)

    @property
    def _limit(self) -> str:
        return f"{self._max_tokens} tokens, the limit from data.max_tokens and the model's context"

    def _reason_to_drop(self, pair: Pair | None) -> str:
        """Empty for a pair that says something."""
        if pair is None:
            return "lack an answer, or have one that is marked as not to be learned"
        if pair.ids[0] != pair.ids[1]:
            return ""
        if pair.was_cut and pair.answers[0] != pair.answers[1]:
            return f"are equal once cut to {self._limit}"
        return "have equal answers"

    def _pair(self, reader: "PairReader", framing: PromptFormat, row: Row) -> Pair | None:
        parts = reader.read(row)
        if parts is None or any(map(is_marked_off, (parts.chosen, parts.rejected))):
            return None
        raw = framing.context.with_input(parts.prompt, row)
        prompt = raw if raw == [] else framing.apply(raw, row)
        chosen_ids, chosen_was_cut = self.text.encode(prompt, parts.chosen)
        rejected_ids, rejected_was_cut = self.text.encode(prompt, parts.rejected)
        chosen, rejected = as_paragraphs(parts.chosen), as_paragraphs(parts.rejected)
        # Pairs with no prompt are not all about one thing.
        key = prompt_key(framing.asked(parts.prompt, row) or chosen)
        return Pair(raw, (chosen, rejected), (chosen_ids, rejected_ids), chosen_was_cut or rejected_was_cut, key)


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
        self._columns = [found[role] for role in ROLES]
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
