"""Tokenising only as much of a huge row as the token limit can use."""

from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING

from rlhf.chat.renderer import Renderer
from rlhf.chat.turns import EncodedTurn, History
from rlhf.config.schema.data import SourcesConfig
from rlhf.types import Messages

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

_SPARE_TOKENS = 1000  # The tokens near a cut may differ from those of the whole text, and none of them may be used.
_CHARS_PER_TOKEN = 8  # Only the first try.
_FEW_MESSAGES = 50


def clipped(text: str, max_tokens: int, count_tokens: Callable[[str], int], keep_end: bool = False) -> str:
    """The whole text, or a part of it that still has well over `max_tokens`."""
    enough = max_tokens + _SPARE_TOKENS
    size = _CHARS_PER_TOKEN * enough
    while 2 * size < len(text):
        part = text[-size:] if keep_end else text[:size]
        if count_tokens(part) > enough:
            return part
        size *= 2
    return text


class ClippingRenderer(Renderer):
    """Of a text that is far over `max_tokens`, it gives the ids of a start that is still over."""

    def __init__(
        self,
        tokenizer: "PreTrainedTokenizerBase",
        template_kwargs: Mapping[str, object],
        data: SourcesConfig,
        max_tokens: int,
    ) -> None:
        self._max_tokens = max_tokens
        super().__init__(tokenizer, template_kwargs, control_tokens=data.control_tokens, ignored=data.ignore_columns)

    def encode(self, texts: list[str]) -> list[list[int]]:
        return super().encode([clipped(text, self._max_tokens, self._count_tokens) for text in texts])

    def learned_turns(self, messages: Messages, first: int, history: History) -> list[EncodedTurn]:
        return self.turns.learned(self._within_reach(messages, first), first, history)

    def _within_reach(self, messages: Messages, first: int) -> Messages:
        """Up to a reply, from message `first` on, that is surely past the limit. Each turn renders all before it."""
        if len(messages) - first <= _FEW_MESSAGES:
            return messages
        tokens = 0
        for place, message in enumerate(messages):
            if message["role"] != "assistant":  # A template may drop a part of an earlier reply.
                tokens += len(self.encode([message["content"]])[0])
            elif place >= first and tokens + place > self._max_tokens:
                return messages[: place + 1]
        return messages

    def _count_tokens(self, text: str) -> int:
        return len(super().encode([text])[0])
