"""Allocates the KV cache's pages, and keeps full ones as a prefix cache. Bookkeeping only: no tensors."""

from array import array
from collections import OrderedDict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from hashlib import blake2b
from typing import NamedTuple

from corral_worker.kernels import PAGE_SIZE


class Block(NamedTuple):
    """The tokens of one full page. Its hash covers them and, through its parent's, the whole prefix."""

    hash: int
    parent: int | None
    tokens: bytes

    @classmethod
    def after(cls, parent: "Block | None", tokens: Sequence[int], images: bytes = b"") -> "Block":
        """`images` identifies the images that start in this page, since placeholder tokens are all alike."""
        packed = array("I", tokens).tobytes()
        salt = parent.hash.to_bytes(8, signed=True) if parent else b""
        digest = blake2b(packed + images, digest_size=8, salt=salt).digest()
        return cls(int.from_bytes(digest, signed=True), parent.hash if parent else None, packed)

    @property
    def token_ids(self) -> list[int]:
        return array("I", self.tokens).tolist()


@dataclass(frozen=True, slots=True)
class Evicted:
    hash: int


class Cleared:
    pass


#: A `Block` as an event means that it was stored.
CacheEvent = Block | Evicted | Cleared


def pages_for(tokens: int) -> int:
    return -(-tokens // PAGE_SIZE)


class PagePool:
    """A page is free, in use by requests, or evictable: unused, but still holding a cached block.

    Released pages are reused before untouched ones, which keeps resident memory low on a CPU.
    """

    def __init__(self, size: int) -> None:
        self.size = size
        self._released: list[int] = []
        self._touched = 0  # pages from this number on have never been used
        self._ref_counts: dict[int, int] = {}
        self._evictable: OrderedDict[int, None] = OrderedDict()  # least recently used first
        self._pages: dict[Block, int] = {}
        self._blocks: dict[int, Block] = {}
        self._events: list[CacheEvent] = []

    @property
    def used(self) -> int:
        return len(self._ref_counts)

    def match_prefix(self, blocks: Iterable[Block]) -> list[int]:
        """The pages of the longest cached prefix of `blocks`."""
        pages = []
        for block in blocks:
            if (page := self._pages.get(block)) is None:
                break
            pages.append(page)
        return pages

    def share(self, pages: list[int]) -> None:
        for page in pages:
            self._ref_counts[page] = self._ref_counts.get(page, 0) + 1
            self._evictable.pop(page, None)

    def grow(self, pages: list[int], tokens: int, spare: int = 0) -> bool:
        """Extend `pages` to hold `tokens`. If that would not leave `spare` pages, change nothing and return False."""
        missing = pages_for(tokens) - len(pages)
        if missing + spare > self.size - self.used:
            return False
        for _ in range(missing):
            pages.append(self._take())
            self._ref_counts[pages[-1]] = 1
        return True

    def release(self, pages: list[int]) -> None:
        """The last become evictable first, so prefixes shrink from the end."""
        for page in reversed(pages):
            self._ref_counts[page] -= 1
            if self._ref_counts[page]:
                continue
            del self._ref_counts[page]
            if page in self._blocks:
                self._evictable[page] = None
            else:
                self._released.append(page)

    def store(self, block: Block, parent: Block | None, page: int) -> None:
        """Add a full, computed page to the prefix cache."""
        if block not in self._pages and (parent is None or parent in self._pages):
            self._pages[block], self._blocks[page] = page, block
            self._events.append(block)

    def flush(self) -> None:
        """Empty the prefix cache. Requests keep the pages that they hold."""
        self._released += self._evictable
        self._evictable, self._pages, self._blocks = OrderedDict(), {}, {}
        self._events.append(Cleared())

    def take_events(self) -> list[CacheEvent]:
        events, self._events = self._events, []
        return events

    def _take(self) -> int:
        if self._released:
            return self._released.pop()
        if self._touched < self.size:
            self._touched += 1
            return self._touched - 1
        page, _ = self._evictable.popitem(last=False)
        block = self._blocks.pop(page)
        del self._pages[block]
        self._events.append(Evicted(block.hash))
        return page
