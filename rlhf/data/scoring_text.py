"""How a prompt and an answer become a reward model's tokens: the same in `rlhf rm` and as a reward source."""

from dataclasses import asdict, dataclass, field
from typing import Any

from rlhf.data.framing import Framing, as_reply, table_template
from rlhf.data.rendering import Renderer
from rlhf.data.table import Table
from rlhf.types import Messages

RECORD = "rlhf_scoring_format"
"""A key of tokenizer_config.json, which an adapter's folder has too."""


@dataclass(frozen=True)
class ScoringFormat:
    chat: bool
    max_tokens: int
    separator: str | None = None
    """Without `chat`, what stands before the answer. None: nothing after text, and a blank line after messages."""
    template_kwargs: dict[str, Any] = field(default_factory=dict)
    prompt_template: str | None = None
    prompt_column: str | None = None
    """The name by which `prompt_template` may call the prompt."""
    system_prompt: str | None = None

    @classmethod
    def recorded_in(cls, tokenizer: Any) -> "ScoringFormat | None":
        """None for a model that `rlhf rm` did not train."""
        record = tokenizer.init_kwargs.get(RECORD)
        return cls(**record) if record else None

    def record_in(self, tokenizer: Any) -> None:
        tokenizer.init_kwargs[RECORD] = asdict(self)

    def framing(self, table: Table, prompt_column: str | None) -> Framing:
        return Framing(table_template(self.prompt_template, table, prompt_column), self.system_prompt, self.chat)


class ScoringText:
    def __init__(self, tokenizer: Any, text_format: ScoringFormat) -> None:
        self.format = text_format
        self._tokenizer, self._renderer = tokenizer, Renderer(tokenizer, text_format.template_kwargs)
        tokenizer.truncation_side = "left"

    def encode(self, prompt: str | Messages, answer: str | Messages) -> tuple[list[int], bool]:
        """The ids, and whether they were cut. The start goes first, since the answer is what is judged."""
        text, limit = self._text(prompt, answer), self.format.max_tokens
        options = {"add_special_tokens": not self.format.chat, "verbose": False}
        ids = self._tokenizer(text, **options)["input_ids"]
        if len(ids) <= limit:
            return ids or [self._tokenizer.eos_token_id], False
        return self._tokenizer(text, truncation=True, max_length=limit, **options)["input_ids"], True

    def _text(self, prompt: str | Messages, answer: str | Messages) -> str:
        if self.format.chat:
            messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
            return self._renderer.chat([*messages, *as_reply(answer)], add_generation_prompt=False)
        separator = default_separator(prompt) if self.format.separator is None else self.format.separator
        return flat(prompt) + (separator if prompt else "") + flat(answer)


def default_separator(prompt: str | Messages) -> str:
    return "" if isinstance(prompt, str) else "\n\n"


def flat(content: str | Messages) -> str:
    return content if isinstance(content, str) else "\n\n".join(message["content"] for message in content)
