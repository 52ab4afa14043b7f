"""Finding the prompts that are too long. Tokenising a million takes minutes, so bounds clear most of them first."""

import re
import unicodedata
from collections.abc import Callable

from rlhf.data.rendering import Renderer
from rlhf.types import Messages

_MARGIN = 8  # Tokens for each text: a tokenizer may add a space, and merge otherwise where the text meets the template.
_BATCH_CHARS = 500_000
_MAX_WORDS = 200_000


class LengthFilter:
    def __init__(self, renderer: Renderer, max_tokens: int) -> None:
        self._renderer, self._max_tokens = renderer, max_tokens
        self._overheads: dict[tuple[str, ...], int | None] = {}
        self._words, self._words_add_up = _WordTokens(), True
        self._waiting: list[tuple[int, str | Messages, str]] = []
        self._waiting_chars = 0
        self._too_long: list[int] = []

    def add(self, index: int, content: str | Messages) -> None:
        """Raises if the chat template refuses the content."""
        if self._fits(content, _size) or (self._words and self._fits(content, self._words.bound)):
            return
        text = self._renderer.prompt_text(content)
        self._waiting.append((index, content, text))
        self._waiting_chars += len(text)
        if self._waiting_chars > _BATCH_CHARS:
            self._learn_words(*self._count_waiting())

    def too_long(self) -> list[int]:
        if self._waiting:
            self._count_waiting()
        return self._too_long

    def _fits(self, content: str | Messages, bound: Callable[[str], int]) -> bool:
        """False means only that the tokens must be counted."""
        if isinstance(content, str):
            return len(self._renderer.start_ids) + bound(content) + _MARGIN <= self._max_tokens
        if max(map(len, content)) > 2:  # Tool calls and the like.
            return False
        roles = tuple([message["role"] for message in content])
        if roles not in self._overheads:
            self._overheads[roles] = self._overhead(roles)
        overhead = self._overheads[roles]
        return overhead is not None and overhead + sum([bound(turn["content"]) for turn in content]) <= self._max_tokens

    def _overhead(self, roles: tuple[str, ...]) -> int | None:
        """The most tokens that the template adds around such messages; None if it repeats or escapes their text."""
        probes = [f'probe {index}: "<é>"\n\\ & end' for index in range(len(roles))]
        text = self._renderer.prompt_text([{"role": r, "content": p} for r, p in zip(roles, probes, strict=True)])
        if any(text.count(probe) != 1 or text.count(probe.partition('"')[0]) != 1 for probe in probes):
            return None
        around = re.split("|".join(map(re.escape, probes)), text)
        return sum(map(len, self._renderer.encode(around))) + _MARGIN * len(roles)

    def _count_waiting(self) -> tuple[list[str], list[int]]:
        waiting, self._waiting, self._waiting_chars = self._waiting, [], 0
        texts = [text for _, _, text in waiting]
        encoded = self._renderer.encode(texts)
        for (index, content, _), ids in zip(waiting, encoded, strict=True):
            if len(self._renderer.missing_start(content, ids)) + len(ids) > self._max_tokens:
                self._too_long.append(index)
        return texts, list(map(len, encoded))

    def _learn_words(self, texts: list[str], counts: list[int]) -> None:
        """Tokenizers split at spaces, so a text takes no more tokens than its words. Every batch checks that anew."""
        if self._words_add_up and len(self._words) < _MAX_WORDS:
            new = [word for word in set(" ".join(texts).split(" ")) if len(word) < 30 and word not in self._words]
            encoded = self._renderer.encode([f" {word}" for word in new]) if new else []
            self._words.update(zip(new, map(len, encoded), strict=True))
        if any(self._words.bound(text) < count for text, count in zip(texts, counts, strict=True)):
            self._words, self._words_add_up = _WordTokens(), False


class _WordTokens(dict[str, int]):
    """The tokens of each word with a space before it."""

    def __missing__(self, word: str) -> int:
        return 1 + _size(word)

    def bound(self, text: str) -> int:
        first, *others = text.split(" ")
        return 1 + _size(first) + sum(map(self.__getitem__, others))


def _size(text: str) -> int:
    """A token covers at least one byte. A tokenizer may normalise first, which can turn one character into many."""
    return len(text) if text.isascii() else max(len(text.encode()), len(unicodedata.normalize("NFKD", text).encode()))
