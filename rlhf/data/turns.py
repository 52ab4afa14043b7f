"""The tokens of an assistant's turns, each behind exactly the prompt that it would be generated from.

No marks in the chat template are needed: a turn is what the template writes after the generation prompt.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

from rlhf.data.columns import is_blank
from rlhf.data.framing import as_reply
from rlhf.data.rendering import Renderer, opening
from rlhf.errors import UserError
from rlhf.types import Messages

_PROBE = "A probe's answer"


@dataclass(frozen=True)
class Turn:
    prompt: list[int]
    reply: list[int]
    """With its stop token."""


@dataclass(frozen=True)
class _Ending:
    written: str
    """All that the template writes after an answer."""
    before_stop: str
    stop_id: int


def follows(prompt: str | Messages, answer: Messages) -> bool:
    """Whether `answer` goes on from the prompt, perhaps with a tool's result, and is not a whole conversation."""
    if answer[0]["role"] == "assistant":
        return True
    if isinstance(prompt, str) or not prompt or prompt[-1]["role"] == "user":
        return False
    return next((message for message in reversed(prompt) if message["role"] == "user"), prompt[-1]) not in answer


class TurnEncoder:
    def __init__(self, tokenizer: Any, renderer: Renderer) -> None:
        self._tokenizer, self._renderer = tokenizer, renderer
        self.stop_ids: set[int] = set()
        """Those that the turns so far were ended with."""

    def continuation(self, prompt: str | Messages, text: str) -> Turn:
        """`text` goes on from plain text, or from a reply that the prompt has started."""
        if isinstance(prompt, str):
            ending = self._plain_ending
            text = text.removesuffix(self._tokenizer.eos_token)
        else:
            ending = self._chat_ending
        return self._turn(prompt, self._renderer.prompt_text(prompt), text + ending.written, ending)

    def replies(self, messages: Messages, first: int) -> list[Turn]:
        """The assistant's turns from message `first` on. One that opens the conversation answers nothing."""
        return [
            self._reply(messages[:place], message)
            for place, message in enumerate(messages)
            if place >= max(first, 1) and message["role"] == "assistant"
            if message.get("tool_calls") or not is_blank(message["content"])
        ]

    def _reply(self, before: Messages, message: dict[str, Any]) -> Turn:
        prompt = self._renderer.chat(before, add_generation_prompt=True)
        whole = self._renderer.chat([*before, message], add_generation_prompt=False)
        if whole.startswith(prompt):
            return self._turn(before, prompt, whole[len(prompt) :], self._chat_ending)
        # Some templates open `<think>` for generation, and strip the reasoning from a finished turn.
        if message.get("tool_calls"):
            raise UserError("the chat template's tool call does not follow its generation prompt. Fix the template.")
        text, opened = message["content"], opening([{"role": "user"}], prompt).strip()
        if opened and text.startswith(opened):
            text = text.removeprefix(opened).lstrip()
        return self._turn(before, prompt, text + self._chat_ending.written, self._chat_ending)

    def _turn(self, content: str | Messages, prompt: str, reply: str, ending: _Ending) -> Turn:
        stop = []
        if reply.endswith(ending.written):  # Otherwise the template ended this turn in another way, as for a tool call.
            reply, stop = reply.removesuffix(ending.written) + ending.before_stop, [ending.stop_id]
        self.stop_ids.update(stop)
        prompt_ids, joined = self._renderer.encode([prompt, prompt + reply])
        keeps_prompt = joined[: len(prompt_ids)] == prompt_ids
        reply_ids = joined[len(prompt_ids) :] if keeps_prompt else self._encode_alone(reply)
        return Turn(self._renderer.missing_start(content, prompt_ids) + prompt_ids, reply_ids + stop)

    def _encode_alone(self, reply: str) -> list[int]:
        """For a reply whose first token would merge with the prompt's last, as no sampled one can."""
        # Some tokenizers add a space at the start of a text, so it is put behind a line break.
        anchor, behind, bare = self._renderer.encode(["\n", "\n" + reply, reply])
        return behind[len(anchor) :] if behind[: len(anchor)] == anchor else bare

    @cached_property
    def _plain_ending(self) -> _Ending:
        if self._tokenizer.eos_token_id is None:
            raise UserError("the tokenizer of model.name has no end-of-text token to end an answer with. Give it one.")
        return _Ending("", "", self._tokenizer.eos_token_id)

    @cached_property
    def _chat_ending(self) -> _Ending:
        """The first special token after an answer stops it. Where the template has none, the end-of-text token does."""
        text = self._renderer.chat([{"role": "user", "content": "Hi"}, *as_reply(_PROBE)], add_generation_prompt=False)
        _, found, written = text.rpartition(_PROBE)
        if not found:
            raise UserError("the chat template leaves out the assistant's messages. Fix model.chat_template.")
        added = self._tokenizer.added_tokens_decoder
        for token in self._renderer.encode([written])[0]:
            if token in added and added[token].special:
                return _Ending(written, written.partition(added[token].content)[0], token)
        return _Ending(written, "", self._plain_ending.stop_id)
