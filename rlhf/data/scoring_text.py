"""How a prompt and an answer become a reward model's tokens: the same in `rlhf rm` and as a reward source."""

from collections.abc import Collection
from dataclasses import asdict, dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING

from rlhf.chat.control_tokens import without_trailing
from rlhf.chat.messages import Content, as_question, with_system_in_question
from rlhf.chat.renderer import Renderer
from rlhf.data.clipping import clipped
from rlhf.data.context import ContextColumns
from rlhf.data.framing import PromptFormat
from rlhf.data.table import Table
from rlhf.data.template import PromptTemplate
from rlhf.types import Record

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
