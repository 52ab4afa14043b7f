"""From text or messages to what the model sees."""

import re
from collections.abc import Mapping
from typing import Any, Literal

from rlhf.errors import UserError
from rlhf.types import Messages

_NO_TEMPLATE = "the tokenizer has no chat template. Give one with model.chat_template, or use a chat model."
_OPEN_REASONING = re.compile(r"(<(\w+:)?(think|thinking|thought|reasoning)>|\[THINK\])\s*\Z")


class Renderer:
    def __init__(self, tokenizer: Any, template_kwargs: Mapping[str, Any] | None = None) -> None:
        self._tokenizer, self._template_kwargs = tokenizer, dict(template_kwargs or {})
        # What the tokenizer puts before plain text, such as BOS. What it puts after, such as EOS, would end a prompt.
        marked, bare = tokenizer("a")["input_ids"], self.encode(["a"])[0]
        self.start_ids: list[int] = marked[: marked.index(bare[0])] if bare else []

    def uses_chat(self, setting: Literal["auto"] | bool) -> bool:
        """Whether text becomes a user's message, given `data.chat`."""
        if setting is True and not self._tokenizer.chat_template:
            raise UserError(f"data.chat is true, but {_NO_TEMPLATE}")
        return bool(setting and self._tokenizer.chat_template)

    def chat(self, messages: Messages, **options: Any) -> str:
        """The chat template's text. `options` are those of `apply_chat_template`. The caller adds the row to errors."""
        if not self._tokenizer.chat_template:
            raise UserError(f"the row is a list of messages, but {_NO_TEMPLATE}")
        try:
            return self._tokenizer.apply_chat_template(
                messages, **self._template_kwargs | options | {"tokenize": False}
            )
        except Exception as error:  # A template is a program, and can raise anything.
            raise UserError(f"the chat template failed: {error!s:.200}. Fix the row or model.chat_template.") from None

    def encode(self, texts: list[str]) -> list[list[int]]:
        """Adds no special token."""
        return self._tokenizer(texts, add_special_tokens=False, return_attention_mask=False, verbose=False)["input_ids"]

    def prompt_text(self, content: str | Messages) -> str:
        """A last message from the assistant is the start of its reply, and stays open."""
        if isinstance(content, str):
            return content
        started = content[-1]["role"] == "assistant"
        return self.chat(content, add_generation_prompt=not started, continue_final_message=started)

    def missing_start(self, content: str | Messages, ids: list[int]) -> list[int]:
        """The ids to put before `ids`, so that there is one BOS. A chat template writes its own, or wants none."""
        return self.start_ids if isinstance(content, str) and ids[: len(self.start_ids)] != self.start_ids else []

    def prompt(self, content: str | Messages) -> tuple[str, list[int]]:
        text = self.prompt_text(content)
        (ids,) = self.encode([text])
        start = self.missing_start(content, ids)
        return (self._tokenizer.decode(start) + text, start + ids) if start else (text, ids)


def opening(content: str | Messages, text: str) -> str:
    """The start of the reply that is already in the prompt's text."""
    if not isinstance(content, str) and content[-1]["role"] == "assistant":
        return content[-1]["content"]
    match = _OPEN_REASONING.search(text[-100:])
    return match[0] if match else ""
