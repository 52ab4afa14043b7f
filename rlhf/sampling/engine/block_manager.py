"""Which pages of the cache are in use, and which tokens each one holds."""

from collections import Counter, OrderedDict, defaultdict
from collections.abc import Hashable, Iterator
from itertools import count
from typing import Any, NamedTuple

from rlhf.kernels.paged_attention import PAGE, pages_for
from rlhf.sampling.base import Request

SCRATCH_PAGE = 0
"""Never handed out. The rows that only fill up a batch write here."""

Before = int | str
"""What comes before a page: the serial number of the page before it, or for a first page its `ModelInput.key`."""

Content = tuple[Before, tuple[int, ...]]
"""All that a page's keys and values depend on."""


class Entry(NamedTuple):
    page: int
    serial: int
    """Never used twice, unlike a page's number, so nothing can follow on from a page that was overwritten."""


class PagePool:
    """A page that nobody refers to is free, but can be found by its tokens until it is taken for others."""

    def __init__(self) -> None:
        self.references = [1]
        """How many sequences hold each page. The scratch page counts as held."""
        self.idle = 0
        """How many of the free pages can still be found."""
        self._free: OrderedDict[int, None] = OrderedDict()
        self._entries: dict[Content, Entry] = {}
        self._contents: dict[int, list[Content]] = defaultdict(list)
        self._serials = count(1)

    @property
    def size(self) -> int:
        return len(self.references)

    @property
    def free(self) -> int:
        return len(self._free)

    def grow(self, size: int) -> None:
        self._free = OrderedDict.fromkeys([*range(self.size, size), *self._free])
        self.references += [0] * (size - self.size)

    def take(self) -> int:
        """A page to write in. Whatever it held can no longer be found."""
        page, _ = self._free.popitem(last=False)
        self.idle -= page in self._contents
        for content in self._contents.pop(page, ()):
            del self._entries[content]
        self.references[page] = 1
        return page

    def share(self, pages: list[int]) -> None:
        for page in pages:
            if not self.references[page]:
                del self._free[page]
                self.idle -= page in self._contents
            self.references[page] += 1

    def give_back(self, pages: list[int]) -> None:
        """Pages that cannot be found are taken again first, and a sequence's end before its start."""
        for page in reversed(pages):
            self.references[page] -= 1
            if not self.references[page]:
                self._free[page] = None
                if page in self._contents:
                    self.idle += 1
                else:
                    self._free.move_to_end(page, last=False)

    def find(self, tokens: list[int], after: Before) -> list[Entry]:
        """The pages that hold a start of these tokens. The last is partly filled only if that completes them."""
        entries = []
        serial = after
        for chunk in _chunks(tokens):
            entry = self._entries.get((serial, chunk))
            if entry is None:
                break
            entries.append(entry)
            serial = entry.serial
        return entries

    def remember(self, tokens: list[int], pages: list[int], after: Before) -> None:
        """A page is only ever appended to, so what it holds now stays true until it is taken.

        The pages must be held by somebody.
        """
        serial = after
        for chunk, page in zip(_chunks(tokens), pages, strict=False):
            content = (serial, chunk)
            if content not in self._entries:
                self._entries[content] = Entry(page, next(self._serials))
                self._contents[page].append(content)
            serial = self._entries[content].serial


def _chunks(tokens: list[int]) -> Iterator[tuple[int, ...]]:
    whole = tuple(tokens)
    return (whole[start : start + PAGE] for start in range(0, len(whole), PAGE))


class PageDemand:
    """How many pages the open requests could use. It is asked after every submission, so it keeps counts."""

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


def _count(counts: Counter[Any], key: Hashable, by: int) -> None:
    """A key whose count falls to 0 goes."""
    if count := counts.pop(key, 0) + by:
        counts[key] = count
