"""From a row's cells to text or messages, under `data.prompt_template`, `data.system_prompt` and `data.chat`."""

import hashlib
import logging
from dataclasses import dataclass
from typing import Any

from rlhf.data.columns import cell, is_blank, match_column, plain_name
from rlhf.data.messages import as_messages, with_system_prompt
from rlhf.data.table import Row, Table
from rlhf.data.template import PromptTemplate
from rlhf.types import Messages

logger = logging.getLogger(__name__)


def text_or_messages(row: Row, column: str | None) -> str | Messages:
    """Empty for a missing or blank cell."""
    value: Any = cell(row, column) if column else None
    if is_blank(value):
        return ""
    if isinstance(value, list | dict):
        return as_messages(value if isinstance(value, list) else [value])
    return str(value)


def as_reply(answer: str | Messages) -> Messages:
    return [{"role": "assistant", "content": answer}] if isinstance(answer, str) else answer


def split_started_reply(prompt: str | Messages) -> tuple[str | Messages, str]:
    """A prompt's last message, if it is the assistant's, is the start of the answer."""
    if isinstance(prompt, str) or not prompt or prompt[-1]["role"] != "assistant":
        return prompt, ""
    return prompt[:-1], prompt[-1]["content"]


def table_template(template: str | None, table: Table, prompt_column: str | None) -> PromptTemplate | None:
    if not template and plain_name(prompt_column or "") == "instruction" and match_column(table, "input"):
        logger.warning("%s: the model sees 'input' only if data.prompt_template has {input}.", table.name)
    return PromptTemplate(template, table, prompt_column) if template else None


@dataclass(frozen=True)
class Framing:
    template: PromptTemplate | None
    system_prompt: str | None
    chat: bool

    def apply(self, raw: str | Messages, row: Row) -> str | Messages:
        """Empty if the row has nothing to ask."""
        if isinstance(raw, str):
            text = self.template.fill(row, raw) if self.template else raw
            if text and self.chat:
                return with_system_prompt([{"role": "user", "content": text}], self.system_prompt)
            return f"{self.system_prompt}\n\n{text}" if text and self.system_prompt else text
        messages = list(raw)
        asked = [place for place, message in enumerate(messages) if message["role"] == "user"]
        if self.template and asked:
            last = messages[asked[-1]]
            messages[asked[-1]] = last | {"content": self.template.fill(row, last["content"])}
        if all(is_blank(message["content"]) for message in ([messages[place] for place in asked] or messages)):
            return ""
        return with_system_prompt(messages, self.system_prompt)

    def key(self, raw: str | Messages, row: Row) -> int:
        """Equal for rows that ask the same, as text or as messages, under any system prompt and template wording."""
        parts = [raw] if isinstance(raw, str) else [turn["content"] for turn in raw if turn["role"] != "system"]
        parts += self.template.other_values(row) if self.template else []
        text = "\n".join(part.strip() for part in parts).strip()
        return int.from_bytes(hashlib.sha256(text.encode()).digest()[:8]) >> 1
