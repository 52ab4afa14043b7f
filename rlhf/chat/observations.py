"""The tokens between two of the policy's turns, when ids are only ever appended."""

from functools import cached_property
from typing import TYPE_CHECKING

from rlhf.chat.messages import as_reply
from rlhf.chat.tool_support import QUESTION, calling, probe_call
from rlhf.types import Message, Messages, Record

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

    from rlhf.chat.renderer import Renderer

_TURN_END_MARKER = "probe_turn_end"

# Where a template has the first of these, the model may end a turn with any, and that closes it.
_ALIKE_STOP_TOKENS = [("<|eot_id|>", "<|eom_id|>"), ("<|call|>", "<|return|>")]


class ObservationEncoder:
    def __init__(self, tokenizer: "PreTrainedTokenizerBase", renderer: "Renderer") -> None:
        self._renderer = renderer
        self._turns = renderer.turns
        self._added = tokenizer.added_tokens_decoder

    def encode(self, history: Messages, turn_ids: list[int], new_messages: Messages, tools: list[Record]) -> list[int]:
        """From the end of the policy's turn, which is the last of `history`, to the start of its next.

        The messages are rendered behind a short stand-in for the history, so the cost does not grow with the episode.
        """
        system = [message for message in history[:1] if message["role"] in ("system", "developer")]
        before = offering(with_variables_of(history, [*system, QUESTION, _stand_in(history[-1])]), tools)
        arrived = [self._renderer.all_markup.as_text(message) for message in new_messages]
        text = self._after_marker([*before, *arrived], add_generation_prompt=True)
        if "tool_calls" in history[-1]:
            text = text.removeprefix(self._rest_of_call(before))
        else:
            text = text.removeprefix(self._renderer.turn_end.before_stop)

        # The template's text starts by ending the turn, which the policy has done itself unless it was cut off.
        (ids,) = self._renderer.encode([text])
        if not ids or ids[0] not in self._added:
            return self._renderer.encode_inside_text(text)
        is_ended = turn_ids[-1] == ids[0] or turn_ids[-1] in self._alike_stop_ids
        return ids[1:] if is_ended else ids

    @cached_property
    def stop_ids(self) -> frozenset[int]:
        """The tokens that the template ends an answer and a call with. A generation config may lack either."""
        found = {self._turns.reply([QUESTION], as_reply("Hello")[0]).reply[-1], *self._alike_stop_ids}
        if self._renderer.template.support.writes_calls:
            last = self._turns.reply([QUESTION], calling(probe_call())).reply[-1]
            if last in self._added and self._added[last].special:
                found.add(last)
        return frozenset(found)

    @cached_property
    def _alike_stop_ids(self) -> set[int]:
        source = self._renderer.template.source
        texts = [text for family in _ALIKE_STOP_TOKENS if family[0] in source for text in family]
        return {token_id for token_id, token in self._added.items() if token.content in texts}

    def _after_marker(self, messages: Messages, add_generation_prompt: bool) -> str:
        return self._renderer.chat(messages, add_generation_prompt=add_generation_prompt).partition(_TURN_END_MARKER)[2]

    def _rest_of_call(self, messages: Messages) -> str:
        """What stands between the marker in the last call and the token that ends the turn."""
        text = self._after_marker(messages, add_generation_prompt=False)
        stop_tokens = [self._added[token_id].content for token_id in self.stop_ids if token_id in self._added]
        places = [text.index(token) for token in stop_tokens if token in text]
        return text[: min(places)] if places else text.removesuffix(self._renderer.turn_end.written)


def offering(messages: Messages, tools: list[Record]) -> Messages:
    return [messages[0] | {"available_tools": tools}, *messages[1:]] if tools else messages


def with_variables_of(source: Messages, messages: Messages) -> Messages:
    """`messages`, under the `chat_template_kwargs` of the row that `source` came from."""
    if not source or not messages or "chat_template_kwargs" not in source[0]:
        return messages
    return [messages[0] | {"chat_template_kwargs": source[0]["chat_template_kwargs"]}, *messages[1:]]


def _stand_in(turn: Message) -> Message:
    """A turn whose last text is a marker. Results may repeat their calls' names and ids, so those stay."""
    if "tool_calls" not in turn:
        return as_reply(_TURN_END_MARKER)[0]
    *earlier, last = turn["tool_calls"]
    calls = [call | probe_call(call["function"]["name"]) for call in earlier]
    return calling(*calls, last | probe_call(last["function"]["name"], _TURN_END_MARKER))
