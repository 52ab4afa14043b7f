"""The data of `rlhf rm`, and how a prompt and an answer become a reward model's tokens, there and as a reward."""

from collections import defaultdict
from collections.abc import Collection
from dataclasses import asdict, dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np

from rlhf.chat.control_tokens import without_trailing
from rlhf.chat.messages import Content, as_paragraphs, as_question, is_marked_off, with_system_in_question
from rlhf.chat.renderer import Renderer
from rlhf.config.schema.data import PairsConfig
from rlhf.data.columns.names import ColumnRoles, missing_column, prompt_key
from rlhf.data.lengths import clipped
from rlhf.data.mixture import Mixture, SourceDataset
from rlhf.data.preferences import (
    PAIR_ROLES,
    PairReader,
    choose_pair_columns,
    repeats_prompt,
    require_prompt_once,
    warn_of_rows,
)
from rlhf.data.prompt_format import ContextColumns, PromptFormat, PromptTemplate, placeholder_names
from rlhf.data.splits import EvalRows, RowFormat, load_splits, report_dropped
from rlhf.data.table import Table
from rlhf.types import Messages, Record, Row

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase


RECORD = "rlhf_scoring_format"
"""A key of tokenizer_config.json, which an adapter's folder has too."""


@dataclass(frozen=True)
class ScoringFormat:
    chat: bool
    max_tokens: int
    separator: str | None = None
    """Without `chat`, what stands before the answer. None: nothing after text, and a blank line after messages."""
    template_kwargs: Record = field(default_factory=dict)
    prompt_template: str | None = None
    prompt_column: str | None = None
    """The name by which `prompt_template` may call the prompt."""
    system_prompt: str | None = None
    context_columns: dict[str, str] = field(default_factory=dict)
    """The columns that gave the system message, the history and the tools."""
    control_tokens: bool = False

    @classmethod
    def recorded_in(cls, tokenizer: "PreTrainedTokenizerBase") -> "ScoringFormat | None":
        """None for a model that `rlhf rm` did not train."""
        record = tokenizer.init_kwargs.get(RECORD)
        return cls(**record) if record else None

    def record_in(self, tokenizer: "PreTrainedTokenizerBase") -> None:
        tokenizer.init_kwargs[RECORD] = asdict(self)

    def framing(self, table: Table, prompt_column: str | None) -> PromptFormat:
        """For another run's prompts, whose columns `table` has."""
        template = PromptTemplate(self.prompt_template, table, prompt_column) if self.prompt_template else None
        return PromptFormat(template, self.system_prompt, self.chat, ContextColumns(self.context_columns))


class ScoringEncoder:
    def __init__(
        self, tokenizer: "PreTrainedTokenizerBase", text_format: ScoringFormat, ignored: Collection[str] | None = None
    ) -> None:
        """`ignored` is `data.ignore_columns`. None is for a reward source, which gets the policy's own prompts."""
        self.format = text_format
        self._tokenizer = tokenizer
        self.renderer = Renderer(
            tokenizer, text_format.template_kwargs, control_tokens=text_format.control_tokens, ignored=ignored or ()
        )
        self._is_source = ignored is None
        tokenizer.truncation_side = "left"

    def encode(self, prompt: Content, answer: Content) -> tuple[list[int], bool]:
        """The ids, and whether they were cut. The start goes first, since the answer is what is judged."""
        ids, was_cut = self._chat_ids(prompt, answer) if self.format.chat else self._plain_ids(prompt, answer)
        return ids or [self._tokenizer.eos_token_id], was_cut

    def _chat_ids(self, prompt: Content, answer: Content) -> tuple[list[int], bool]:
        if self._is_source and not self.renderer.template.support.has_system_role:
            prompt = with_system_in_question(as_question(prompt))
        (ids,) = self.renderer.encode([self._end_of(self._text(prompt, answer))])
        limit = self.format.max_tokens
        return ids[max(len(ids) - limit, 0) :], len(ids) > limit

    def _plain_ids(self, prompt: Content, answer: Content) -> tuple[list[int], bool]:
        separator = default_separator(prompt) if self.format.separator is None else self.format.separator
        text = self._text(prompt, answer, separator if prompt else "")
        if self._adds_end_token:
            text = without_trailing(text, [self._tokenizer.eos_token])
        text = self._end_of(text)
        ids = self._tokenizer(text, verbose=False)["input_ids"]
        if len(ids) <= self.format.max_tokens:
            return ids, False
        return self._tokenizer(text, truncation=True, max_length=self.format.max_tokens)["input_ids"], True

    def _end_of(self, text: str) -> str:
        return clipped(text, self.format.max_tokens, lambda part: len(self.renderer.encode([part])[0]), keep_end=True)

    @cached_property
    def _adds_end_token(self) -> bool:
        return self._tokenizer("a")["input_ids"][-1:] == [self._tokenizer.eos_token_id]

    def _text(self, prompt: Content, answer: Content, separator: str | None = None) -> str:
        return self.renderer.scored(prompt, answer, separator, check=not self._is_source)


def default_separator(prompt: Content) -> str:
    return "" if isinstance(prompt, str) else "\n\n"


@dataclass(frozen=True)
class Pair:
    """Of each two, the chosen answer's comes first."""

    prompt: Content
    answers: tuple[str, str]
    ids: tuple[list[int], list[int]]
    was_cut: bool
    key: int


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
        row_format = RowFormat(PAIR_ROLES, self._examples, placeholder_names(data.prompt_template or ""))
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
