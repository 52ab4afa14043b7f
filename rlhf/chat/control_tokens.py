"""Keeping `<|im_end|>` and its like as text when a message holds them.

A chat template turns messages and its own control tokens into one string. So a break is put inside each control
token of the messages, and the text on either side of a break is tokenised apart.
"""

import logging
import re
from collections.abc import Iterable
from typing import TypeVar, cast

logger = logging.getLogger(__name__)

T = TypeVar("T")

BREAK = "\ufdd0\ufdd1"  # Unicode reserves these for a program's own use.
_ANY_BREAK = re.compile(BREAK + r"|\\ufdd0\\ufdd1")  # A template may have escaped it, as JSON.


class ControlTokens:
    def __init__(self, tokens: Iterable[str], warns: bool = True) -> None:
        longest_first = sorted((token for token in tokens if len(token) > 1), key=len, reverse=True)
        self._pattern = re.compile("|".join(map(re.escape, longest_first)) or "(?!)")
        self._has_told = not warns

    def occur_in(self, text: str) -> bool:
        return self._pattern.search(text) is not None

    def as_text(self, value: T) -> T:
        """A copy with a break in every control token, at any depth."""
        if isinstance(value, str):
            return cast(T, self._pattern.sub(self._with_break, value))
        if isinstance(value, list):
            return cast(T, [self.as_text(item) for item in value])
        if isinstance(value, dict):
            return cast(T, {self.as_text(key): self.as_text(item) for key, item in value.items()})
        return value

    def _with_break(self, match: re.Match[str]) -> str:
        token = match[0]
        if not self._has_told:
            self._has_told = True
            logger.warning(
                "A message holds %r, which is kept as text. If the data means the model's control token, "
                "set data.control_tokens=true. A reward model keeps the setting that it was trained with.",
                token,
            )
        return token[0] + BREAK + token[1:]


def split_at_breaks(text: str) -> list[str]:
    return _ANY_BREAK.split(text)


def without_breaks(text: str) -> str:
    return _ANY_BREAK.sub("", text)


def without_trailing(text: str, tokens: list[str]) -> str:
    """Takes any of `tokens` off the end, however often they stand there, with the space after them."""
    while True:
        stripped = text.rstrip()
        token = next((token for token in tokens if token and stripped.endswith(token)), None)
        if token is None:
            return text
        text = stripped.removesuffix(token)
