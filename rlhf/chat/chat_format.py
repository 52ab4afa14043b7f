"""From an episode's messages to token ids and back, in the model's own chat format."""

import logging
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from functools import cached_property

from transformers import PreTrainedTokenizerBase

from rlhf.chat.control_tokens import BREAK
from rlhf.chat.dialects import REASONING_FIELDS
from rlhf.chat.reasoning import leading_thought, open_thought, split_channels, without_tags
from rlhf.chat.renderer import Renderer
from rlhf.chat.template import PLAIN_TEMPLATE
from rlhf.chat.tool_calls import CallSyntax, FoundCalls, candidates, find_calls
from rlhf.chat.tool_format import QUESTION, calling, probe_call, probe_tool
from rlhf.chat.turns import offering
from rlhf.errors import UserError
from rlhf.types import CHARS_PER_TOKEN, Message, Messages, Record

logger = logging.getLogger(__name__)

CUT_NOTE = "\n[cut]"
THOUGHT_TAG_TOKENS = 16  # Tokens that are enough to see whether the prompt opens a thought.
_ANOTHER_TEMPLATE = "Use another model.chat_template. One that knows nothing of tools gets our own format for them."


@dataclass(frozen=True)
class ParsedTurn:
    message: Message
    text: str
    """The whole reply as it was written, without the stop token."""
    calls: list[Record]
    malformed: list[str]
    """Why each bad call is not run."""


class ChatFormat:
    def __init__(
        self,
        tokenizer: PreTrainedTokenizerBase,
        template_kwargs: Mapping[str, object] | None = None,
        *,
        control_tokens: bool = False,
        ignored: Collection[str] = (),
    ) -> None:
        """The keywords are as for `Renderer`, but `control_tokens` never applies to a tool's result."""
        self._tokenizer = tokenizer
        if not tokenizer.chat_template:
            logger.info("The tokenizer has no chat template, so episodes get a plain one (docs/tool-calls.md).")
            template_kwargs = {"chat_template": PLAIN_TEMPLATE}
        self._renderer = Renderer(tokenizer, template_kwargs, control_tokens=control_tokens, ignored=ignored)
        self._template = self._renderer.template
        self._turns = self._renderer.turns
        self._observations = self._turns.observations
        self._special = {token_id for token_id, token in tokenizer.added_tokens_decoder.items() if token.special}

    def prompt(self, messages: Messages, tools: list[Record]) -> tuple[str, list[int]]:
        """The conversation as the chat template writes it, up to where the policy goes on."""
        if tools:
            _ = self._syntax  # A format that cannot be read is refused before anything is sampled.
        return self._prompt(self._renderer.adapt(offering(messages, tools)))

    def with_history(self, asked: Messages, played: Messages, tools: list[Record]) -> list[int]:
        """A later turn's prompt, rendered afresh. What the environment said stays text, as in `observation`."""
        as_text = self._renderer.all_markup.as_text
        later = [message if message["role"] == "assistant" else as_text(message) for message in played]
        return self._prompt([*self._renderer.adapt(offering(asked, tools)), *later])[1]

    def parse(self, prompt_ids: list[int], turn_ids: list[int], finish_reason: str, tools: list[Record]) -> ParsedTurn:
        ends_in_token = finish_reason == "stop" and (turn_ids[-1] in self.stop_ids or turn_ids[-1] in self._special)
        text = self._decode(turn_ids[:-1] if ends_in_token else turn_ids)
        stop_token = self._decode(turn_ids[-1:]) if ends_in_token else ""
        thought, answer = leading_thought(open_thought(self._decode(prompt_ids[-THOUGHT_TAG_TOKENS:])) + text)
        found = FoundCalls(answer)
        if tools:
            was_cut = finish_reason != "stop"
            found = find_calls(answer, stop_token, self._syntax, tools, was_cut=was_cut, parallel=self._takes_parallel)
        return ParsedTurn(self._message(thought, found), text, found.calls, found.malformed)

    def shortened(self, messages: Messages, max_tokens: int) -> Messages:
        """Cuts each message's text to `max_tokens`, which include a note that says so."""
        return [message | {"content": self._cut(message["content"], max_tokens)} for message in messages]

    def observation(
        self, history: Messages, turn_ids: list[int], new_messages: Messages, tools: list[Record]
    ) -> list[int]:
        """The ids from the end of the policy's turn, which is the last of `history`, to the start of its next."""
        return self._observations.encode(history, turn_ids, self._alternating(new_messages), tools)

    @property
    def stop_ids(self) -> frozenset[int]:
        return self._observations.stop_ids

    @cached_property
    def _syntax(self) -> CallSyntax:
        """The first that reads back a call as the template writes it."""
        tools, call = [probe_tool()], probe_call()
        question = offering([QUESTION], tools)
        try:
            self._renderer.chat(
                [*question, calling(call), {"role": "tool", "content": "1"}], add_generation_prompt=True
            )
        except UserError as error:
            problem = str(error).partition(". ")[0]
            raise UserError(f"In a trial with a tool, {problem}. {_ANOTHER_TEMPLATE}") from None
        turn = self._turns.reply(question, calling(call))
        ends_in_token = turn.reply[-1] in self.stop_ids
        stop_token = self._decode(turn.reply[-1:]) if ends_in_token else ""
        written = self._decode(turn.reply).removesuffix(stop_token)
        _, example = leading_thought(open_thought(self._decode(turn.prompt[-THOUGHT_TAG_TOKENS:])) + written)
        for syntax in candidates(self._tokenizer.response_template, example):
            found = find_calls(example, stop_token, syntax, tools, was_cut=False, parallel=True)
            if [one["function"] for one in found.calls] == [call["function"]]:
                return syntax
        raise UserError(
            f"The chat template writes a tool call as {example!r:.200}, which is no format that we can read. "
            "Describe it as `response_template` in tokenizer_config.json, or use another model.chat_template."
        )

    @cached_property
    def _takes_parallel(self) -> bool:
        in_our_format = self._template.needs_our_format(has_tools=True, has_calls=True)
        return in_our_format or self._template.support.writes_parallel_calls

    def _message(self, thought: str, found: FoundCalls) -> Message:
        """Reasoning gets its own field if the template knows of reasoning. Otherwise it is text like any other."""
        source = self._template.source
        reasoning, content = "", thought + found.rest
        if "<|channel|>" in source:
            hidden, shown = split_channels(content.removesuffix(found.malformed_text))
            reasoning = hidden or ""
            content = (shown or "") + (found.malformed_text if content.endswith(found.malformed_text) else "")
            if found.calls:  # The template takes text beside a call for reasoning, and refuses to have both.
                reasoning, content = reasoning + content, ""
        elif thought and any(word in source for word in (*REASONING_FIELDS, "</think>")):
            reasoning, content = without_tags(thought), found.rest.lstrip()
        message: Message = {"role": "assistant", "content": content.strip() if found.calls else content}
        if reasoning:
            message["reasoning_content"] = reasoning
        if found.calls:
            message["tool_calls"] = found.calls
        return message

    def _prompt(self, messages: Messages) -> tuple[str, list[int]]:
        return self._renderer.prompt(
            self._alternating([self._renderable(message) for message in messages]), adapt=False
        )

    def _renderable(self, message: Message) -> Message:
        if message["role"] == "tool":
            return self._renderer.all_markup.as_text(message)
        if message["role"] == "assistant" and not message["content"] and "tool_calls" not in message:
            return message | {"content": BREAK}  # Some templates refuse an empty turn. A break takes no token.
        return message

    def _alternating(self, messages: Messages) -> Messages:
        """A game may open after a prompt of the data, and some templates refuse two user messages in a row."""
        joined: Messages = []
        for message in messages:
            is_second = bool(joined) and joined[-1]["role"] == message["role"] == "user"
            if is_second and not self._template.support.takes_two_questions:
                joined[-1] = joined[-1] | {"content": joined[-1]["content"] + "\n\n" + message["content"]}
            else:
                joined.append(message)
        return joined

    def _cut(self, text: str, max_tokens: int) -> str:
        start = text[: max_tokens * CHARS_PER_TOKEN].encode(errors="replace").decode()
        ids = self._encode_as_text(start)
        if len(start) == len(text) and len(ids) <= max_tokens:
            return start
        # A cut can fall inside a character, or change how the end is tokenised.
        for count in range(min(max_tokens, len(ids)), 0, -1):
            shorter = self._decode(ids[:count]).rstrip("\ufffd") + CUT_NOTE
            if len(self._encode_as_text(shorter)) <= max_tokens:
                return shorter
        return self._decode(ids[:max_tokens]).rstrip("\ufffd")

    def _encode_as_text(self, text: str) -> list[int]:
        return self._renderer.encode([self._renderer.all_markup.as_text(text)])[0]

    def _decode(self, ids: list[int]) -> str:
        return self._tokenizer.decode(ids, skip_special_tokens=False, clean_up_tokenization_spaces=False)
