"""Who holds which page of the KV cache, and which prefixes the pages keep for later requests."""

from collections import OrderedDict
from collections.abc import Iterable

from corral_worker.cache.blocks import Block, CacheEvent, Cleared, Evicted

PAGE_SIZE = 16
"""Tokens in a page. A token's slot in the cache is `page * PAGE_SIZE + position % PAGE_SIZE`."""


def pages_for(tokens: int) -> int:
    return -(-tokens // PAGE_SIZE)


class PagePool:
    """A page is free, held by requests, or idle: held by none, and kept for its block until room is needed.

    Released pages go out before fresh ones, so that resident memory grows no further than it must.
    """

    def __init__(self, size: int) -> None:
        self.size = size
        self._released: list[int] = []
        self._touched = 0
        self._holders: dict[int, int] = {}
        self._idle: OrderedDict[int, None] = OrderedDict()  # least recently used first
        self._pages: dict[Block, int] = {}
        self._blocks: dict[int, Block] = {}
        self._events: list[CacheEvent] = []

    @property
    def used(self) -> int:
        return len(self._holders)

    def find(self, blocks: Iterable[Block]) -> list[int]:
        """The pages of the leading blocks that are cached."""
        pages = []
        for block in blocks:
            if (page := self._pages.get(block)) is None:
                break
            pages.append(page)
        return pages

    def share(self, pages: list[int]) -> None:
        for page in pages:
            self._holders[page] = self._holders.get(page, 0) + 1
            self._idle.pop(page, None)

    def grow(self, pages: list[int], tokens: int) -> bool:
        """Extend `pages` until it holds `tokens`. If too few can be had, change nothing and say so."""
        missing = pages_for(tokens) - len(pages)
        if missing > self.size - self.used:
            return False
        for _ in range(missing):
            pages.append(self._take())
            self._holders[pages[-1]] = 1
        return True

    def release(self, pages: list[int]) -> None:
        """Take the pages back, and empty the list. The last are evicted first, since they are no use alone."""
        while pages:
            page = pages.pop()
            self._holders[page] -= 1
            if self._holders[page]:
                continue
            del self._holders[page]
            if page in self._blocks:
                self._idle[page] = None
            else:
                self._released.append(page)

    def store(self, block: Block, parent: Block | None, page: int) -> None:
        """Offer a page that is full and computed to later requests."""
        if block not in self._pages and (parent is None or parent in self._pages):
            self._pages[block], self._blocks[page] = page, block
            self._events.append(block)

    def flush(self) -> None:
        """Forget every prefix. Requests keep the pages that they hold."""
        self._released += self._idle
        self._idle, self._pages, self._blocks = OrderedDict(), {}, {}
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
        page, _ = self._idle.popitem(last=False)
        block = self._blocks.pop(page)
        del self._pages[block]
        self._events.append(Evicted(block.hash))
        return page
