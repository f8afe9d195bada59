"""Which pages of the KV cache are free."""

PAGE_SIZE = 16
"""Tokens in a page. A token's slot in the cache is `page * PAGE_SIZE + position % PAGE_SIZE`."""


def pages_for(tokens: int) -> int:
    return -(-tokens // PAGE_SIZE)


class PagePool:
    """Hands out released pages before fresh ones, so resident memory follows the peak load."""

    def __init__(self, size: int) -> None:
        self.size = size
        self._released: list[int] = []
        self._touched = 0

    @property
    def used(self) -> int:
        return self._touched - len(self._released)

    def grow(self, pages: list[int], tokens: int) -> bool:
        """Extend `pages` until it holds `tokens`. If too few are free, change nothing and say so."""
        missing = pages_for(tokens) - len(pages)
        if missing > self.size - self.used:
            return False
        for _ in range(missing):
            if self._released:
                pages.append(self._released.pop())
            else:
                pages.append(self._touched)
                self._touched += 1
        return True

    def release(self, pages: list[int]) -> None:
        """Take the pages back, and empty the list."""
        self._released.extend(reversed(pages))
        pages.clear()
