"""Message lists from users' data, checked and in one form."""

from typing import Any

from rlhf.errors import UserError
from rlhf.types import Messages

_SHAREGPT_ROLES = {"human": "user"} | dict.fromkeys(("gpt", "chatgpt", "bard", "bing", "bot", "model"), "assistant")


def as_messages(value: Any) -> Messages:
    """A new list in which each message has a `role` and a text `content`. The caller adds the row to errors."""
    if not isinstance(value, list):
        raise UserError(f"expected text or a list of messages, but found {value!r:.60}.")
    return [_as_message(number, item) for number, item in enumerate(value, 1)]


def with_system_prompt(messages: Messages, system_prompt: str | None) -> Messages:
    """A conversation's own system message wins."""
    if not system_prompt or messages[0]["role"] == "system":
        return messages
    return [{"role": "system", "content": system_prompt}, *messages]


def _as_message(number: int, item: Any) -> dict[str, Any]:
    # Parquet gives every message the keys of all others, as nulls.
    message = {key: value for key, value in item.items() if value is not None} if isinstance(item, dict) else {}
    if "role" not in message and isinstance(speaker := message.get("from"), str):
        message = {"role": _SHAREGPT_ROLES.get(speaker.lower(), speaker.lower()), "content": message.get("value")}
    content = message.get("content", "" if "tool_calls" in message else None)
    if isinstance(content, list):
        if not all(isinstance(part, dict) and isinstance(part.get("text"), str) for part in content):
            raise UserError(f"message {number} has a part that is not text. Only text is supported.")
        content = "".join(part["text"] for part in content)
    if not isinstance(message.get("role"), str) or not isinstance(content, str):
        raise UserError(f'message {number} must be like {{"role": "user", "content": "Hi"}}, but is {item!r:.60}.')
    message["content"] = content
    return message
