"""How many pages the open requests could use. It is asked after every submission, so it keeps counts."""

from collections import Counter
from typing import TypeVar

from rlhf.kernels.cache import PAGE, pages_for
from rlhf.sampling.base import Request

Key = TypeVar("Key")


class PageDemand:
    def __init__(self) -> None:
        self.prompt_pages = 0
        """The full pages of the distinct prompts. Each is stored once."""
        self._prompts: Counter[tuple[str, tuple[int, ...]]] = Counter()
        # Requests by their number of pages, with and without the prompt's. There are few distinct numbers.
        self._all_pages: Counter[int] = Counter()
        self._own_pages: Counter[int] = Counter()

    def add(self, request: Request) -> None:
        self._change(request, by=1)

    def remove(self, request: Request) -> None:
        self._change(request, by=-1)

    def longest(self) -> int:
        """The pages of the longest request."""
        return max(self._all_pages, default=0)

    def largest_batch(self, rows: int) -> int:
        """The most pages that this many requests can need beside `prompt_pages`."""
        total = 0
        for pages, requests in sorted(self._own_pages.items(), reverse=True):
            taken = min(requests, rows)
            total += taken * pages
            rows -= taken
        return total

    def _change(self, request: Request, by: int) -> None:
        prefilled = len(request.prompt) - 1
        full_pages = prefilled // PAGE
        pages = pages_for(prefilled + request.sampling.stop.max_new_tokens)
        _count(self._all_pages, pages, by)
        _count(self._own_pages, pages - full_pages, by)
        prompts_before = len(self._prompts)
        _count(self._prompts, (request.prompt.key, tuple(request.prompt.ids)), by)
        self.prompt_pages += (len(self._prompts) - prompts_before) * full_pages


def _count(counts: Counter[Key], key: Key, by: int) -> None:
    """A key whose count falls to 0 goes."""
    if count := counts.pop(key, 0) + by:
        counts[key] = count
