"""Which blocks of the cache are in use, and which tokens each one holds."""

from collections import Counter, OrderedDict, defaultdict
from collections.abc import Hashable, Iterator
from itertools import count
from typing import Any, NamedTuple

from rlhf.kernels.paged_attention import BLOCK_SIZE, blocks_for
from rlhf.sampling.base import SamplingRequest

SCRATCH_BLOCK = 0
"""Never handed out. The rows that only fill up a batch write here."""

Before = int | str
"""What comes before a block: the serial number of the block before it, or for a first block its `ModelInput.key`."""

Content = tuple[Before, tuple[int, ...]]
"""All that a block's keys and values depend on."""


class CachedBlock(NamedTuple):
    block: int
    serial: int
    """Never used twice, unlike a block's number, so nothing can follow on from a block that was overwritten."""


class BlockManager:
    """A block that nobody refers to is free, but can be found by its tokens until it is taken for others."""

    def __init__(self) -> None:
        self.ref_counts = [1]
        """How many sequences hold each block. The scratch block counts as held."""
        self.idle = 0
        """How many of the free blocks can still be found."""
        self._free: OrderedDict[int, None] = OrderedDict()
        self._entries: dict[Content, CachedBlock] = {}
        self._contents: dict[int, list[Content]] = defaultdict(list)
        self._serials = count(1)

    @property
    def size(self) -> int:
        return len(self.ref_counts)

    @property
    def free_count(self) -> int:
        return len(self._free)

    def grow(self, size: int) -> None:
        self._free = OrderedDict.fromkeys([*range(self.size, size), *self._free])
        self.ref_counts += [0] * (size - self.size)

    def allocate(self) -> int:
        """A block to write in. Whatever it held can no longer be found."""
        block, _ = self._free.popitem(last=False)
        self.idle -= block in self._contents
        for content in self._contents.pop(block, ()):
            del self._entries[content]
        self.ref_counts[block] = 1
        return block

    def share(self, blocks: list[int]) -> None:
        for block in blocks:
            if not self.ref_counts[block]:
                del self._free[block]
                self.idle -= block in self._contents
            self.ref_counts[block] += 1

    def free(self, blocks: list[int]) -> None:
        """Blocks that cannot be found are taken again first, and a sequence's end before its start."""
        for block in reversed(blocks):
            self.ref_counts[block] -= 1
            if not self.ref_counts[block]:
                self._free[block] = None
                if block in self._contents:
                    self.idle += 1
                else:
                    self._free.move_to_end(block, last=False)

    def find(self, tokens: list[int], after: Before) -> list[CachedBlock]:
        """The blocks that hold a start of these tokens. The last is partly filled only if that completes them."""
        entries = []
        serial = after
        for chunk in _chunks(tokens):
            entry = self._entries.get((serial, chunk))
            if entry is None:
                break
            entries.append(entry)
            serial = entry.serial
        return entries

    def remember(self, tokens: list[int], blocks: list[int], after: Before) -> None:
        """A block is only ever appended to, so what it holds now stays true until it is taken.

        The blocks must be held by somebody.
        """
        serial = after
        for chunk, block in zip(_chunks(tokens), blocks, strict=False):
            content = (serial, chunk)
            if content not in self._entries:
                self._entries[content] = CachedBlock(block, next(self._serials))
                self._contents[block].append(content)
            serial = self._entries[content].serial


def _chunks(tokens: list[int]) -> Iterator[tuple[int, ...]]:
    whole = tuple(tokens)
    return (whole[start : start + BLOCK_SIZE] for start in range(0, len(whole), BLOCK_SIZE))


class BlockDemand:
    """How many blocks the open requests could use. It is asked after every submission, so it keeps counts."""

    def __init__(self) -> None:
        self.prompt_blocks = 0
        """The full blocks of the distinct prompts. Each is stored once."""
        self._prompts: Counter[tuple[str, tuple[int, ...]]] = Counter()
        # Requests by their number of blocks, with and without the prompt's. There are few distinct numbers.
        self._all_blocks: Counter[int] = Counter()
        self._own_blocks: Counter[int] = Counter()

    def add(self, request: SamplingRequest) -> None:
        self._change(request, by=1)

    def remove(self, request: SamplingRequest) -> None:
        self._change(request, by=-1)

    def longest(self) -> int:
        """The blocks of the longest request."""
        return max(self._all_blocks, default=0)

    def largest_batch(self, rows: int) -> int:
        """The most blocks that this many requests can need beside `prompt_blocks`."""
        total = 0
        for blocks, requests in sorted(self._own_blocks.items(), reverse=True):
            taken = min(requests, rows)
            total += taken * blocks
            rows -= taken
        return total

    def _change(self, request: SamplingRequest, by: int) -> None:
        prefilled = len(request.prompt) - 1
        full_blocks = prefilled // BLOCK_SIZE
        blocks = blocks_for(prefilled + request.sampling.stop.max_new_tokens)
        _count(self._all_blocks, blocks, by)
        _count(self._own_blocks, blocks - full_blocks, by)
        prompts_before = len(self._prompts)
        _count(self._prompts, (request.prompt.key, tuple(request.prompt.ids)), by)
        self.prompt_blocks += (len(self._prompts) - prompts_before) * full_blocks


def _count(counts: Counter[Any], key: Hashable, by: int) -> None:
    """A key whose count falls to 0 goes."""
    if count := counts.pop(key, 0) + by:
        counts[key] = count
