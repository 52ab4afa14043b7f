"""From a row's prompt to what is asked: under the row's context columns and the `data` keys that shape a prompt."""

import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field

from rlhf.chat.messages import Content, as_paragraphs, as_question, as_reply, has_started_reply
from rlhf.chat.reasoning import after_reasoning
from rlhf.data.context import ContextColumns, refuse_media
from rlhf.data.table import Table
from rlhf.data.template import PromptTemplate
from rlhf.literals import is_blank
from rlhf.types import Message, Messages, Row

_STOP_TOKEN = re.compile(r"(<\|\w+\|>|</s>|<eos>|<end_of_turn>)\Z")


@dataclass(frozen=True)
class PromptFormat:
    template: PromptTemplate | None
    system_prompt: str | None
    chat: bool
    context: ContextColumns = field(default_factory=ContextColumns)

    @classmethod
    def for_table(
        cls,
        table: Table,
        prompt_column: str | None,
        spare_columns: Collection[str],
        *,
        prompt_template: str | None,
        system_prompt: str | None,
        chat: bool,
    ) -> "PromptFormat":
        """`spare_columns` have no role, and are not ignored. Those that the template names are left to it."""
        template = PromptTemplate(prompt_template, table, prompt_column) if prompt_template else None
        candidates = [column for column in spare_columns if not template or column not in template.other_columns]
        refuse_media(table, candidates)
        return cls(template, system_prompt, chat, ContextColumns.find(table, candidates, prompt_column))

    @property
    def columns(self) -> list[str]:
        """Those that it reads."""
        return [*self.context.columns.values(), *(self.template.other_columns if self.template else ())]

    def apply(self, raw: Content, row: Row) -> Content:
        """Empty if the row has nothing to ask."""
        asked = self._filled_text(raw, row) if isinstance(raw, str) else self._filled_messages(raw, row)
        if not asked:
            return ""
        messages = as_question(asked)
        if self.context.columns:
            messages = self._with_context(messages, row)
        if self.system_prompt and messages[0]["role"] not in ("system", "developer"):  # A row's own one wins.
            messages = [{"role": "system", "content": self.system_prompt}, *messages]
        if "tools" in self.context.columns and (tools := self.context.tools(row)):
            messages = [messages[0] | {"available_tools": tools}, *messages[1:]]
        if self.context.columns and (variables := self.context.variables(row)):
            messages = [messages[0] | {"chat_template_kwargs": variables}, *messages[1:]]
        return as_paragraphs(messages) if isinstance(raw, str) and not self.chat else messages

    def asked(self, raw: Content, row: Row) -> Messages:
        """All that the row itself puts before the model, whatever the `data` keys wrap around that."""
        messages = as_question(self.context.with_input(raw, row)) if raw else []
        if self.template:
            messages = [*messages, *(as_question(value)[0] for value in self.template.other_values(row))]
        return self._with_context(messages, row) if messages and self.context.columns else messages

    def _filled_text(self, text: str, row: Row) -> str:
        return self.template.fill(row, text) if self.template else text

    def _filled_messages(self, raw: Messages, row: Row) -> Messages:
        """The template wraps the last question."""
        messages = list(raw)
        places = [place for place, message in enumerate(messages) if message["role"] == "user"]
        if places and self.template:
            last = messages[places[-1]]
            messages[places[-1]] = last | {"content": self.template.fill(row, last["content"])}
        questions = [messages[place] for place in places] or messages
        return [] if all(is_blank(message["content"]) for message in questions) else messages

    def _with_context(self, messages: Messages, row: Row) -> Messages:
        own_system = messages[:1] if messages[0]["role"] in ("system", "developer") else []
        turns = messages[len(own_system) :]
        messages = [*own_system, *_without_overlap(self.context.history(row), turns), *turns]
        system = self.context.system(row)
        if not system:
            return messages
        first = messages[0]
        if first["role"] not in ("system", "developer"):
            return [{"role": "system", "content": system}, *messages]
        if system.strip() in first["content"]:
            return messages
        return [first | {"content": f"{system}\n\n{first['content']}"}, *messages[1:]]


def without_answer(prompt: Content, answers: Sequence[Content]) -> Content:
    """For answers that are learned. They may also repeat a reply that the prompt has started."""
    question, started = split_started_reply(prompt)
    is_repeated = all(isinstance(answer, str) and answer.lstrip().startswith(started.strip()) for answer in answers)
    return question if is_repeated and len(started.split()) > 1 else without_copy(prompt, answers)  # A word may recur.


def without_copy(prompt: Content, answers: Sequence[Content]) -> Content:
    """Data often has a whole conversation in one column, and its last reply once more in another."""
    if isinstance(prompt, str):
        return prompt
    for answer in filter(None, answers):
        replies = as_reply(answer)
        if len(replies) < len(prompt) and list(map(_gist, prompt[-len(replies) :])) == list(map(_gist, replies)):
            return prompt[: -len(replies)]
    return prompt


def _without_overlap(history: Messages, turns: Messages) -> Messages:
    """A history may end with the question, or be the start of the conversation that stands beside it."""
    if not history:
        return history
    earlier, later = list(map(_gist, history)), list(map(_gist, turns))
    if earlier == later[: len(earlier)]:
        return []
    return history[:-1] if earlier[-1:] == later[:1] else history


def _gist(message: Message) -> tuple[str, str, list[object]]:
    """One copy of a reply may have its thought or its stop token, and the other not."""
    text = (after_reasoning(message["content"]) or message["content"]).strip()
    calls = [call["function"] for call in message.get("tool_calls", [])]
    return message["role"], _STOP_TOKEN.sub("", text).rstrip(), calls


def split_started_reply(prompt: Content) -> tuple[Content, str]:
    """The prompt without the start of the answer, and that start."""
    if isinstance(prompt, str) or not has_started_reply(prompt):
        return prompt, ""
    return prompt[:-1], prompt[-1]["content"]
