"""A router's limit on the bytes that its open requests hold together."""

from collections.abc import Callable
from typing import Self

from corral.domain.errors import Overloaded

_MIN_LIMIT_BYTES = 1 << 30
_LARGEST_BODIES = 16
# Requests up to this size are always taken.
_FREE_BYTES = 256 << 10
# Requests past this size may fill only half, so that they leave room for the others.
_LARGE_BYTES = 16 << 20


class MemoryLimit:
    """For the bodies of all open requests, and the images fetched for them."""

    def __init__(self, max_body_bytes: int) -> None:
        self.limit = max(_MIN_LIMIT_BYTES, _LARGEST_BODIES * max_body_bytes)
        self.used = 0
        #: Those that count and whose bodies are still arriving, oldest first.
        self.uploads: dict[RequestMemory, None] = {}


class RequestMemory:
    """One request's share. Bytes count as they arrive, so a client that only declares a size holds nothing."""

    def __init__(self, shared: MemoryLimit, interrupt: Callable[[Exception], None]) -> None:
        self._shared = shared
        self._interrupt = interrupt
        self._size = 0
        self._counted = 0
        self._is_uploading = True
        self._is_evicted = False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.release()

    def add(self, size: int) -> None:
        if self._is_evicted:
            raise _evicted()
        self._size += size
        if self._size <= _FREE_BYTES:
            return
        shared, new = self._shared, self._size - self._counted
        limit = shared.limit // 2 if self._size > _LARGE_BYTES else shared.limit
        if shared.used + new > limit and not self._evict_uploads(shared.used + new - limit):
            raise Overloaded(f"The router is at its limit of {limit >> 20} MiB for the bodies of open requests")
        shared.used += new
        self._counted = self._size
        if self._is_uploading:
            shared.uploads[self] = None

    def end_upload(self) -> None:
        self._is_uploading = False
        self._shared.uploads.pop(self, None)

    def release(self) -> None:
        self.end_upload()
        self._shared.used -= self._counted
        self._size = self._counted = 0

    def _evict_uploads(self, needed: int) -> bool:
        """Ends older uploads, if that makes enough room. Otherwise stalled uploads would lock everyone out."""
        chosen = []
        for upload in self._shared.uploads:
            if upload is self or needed <= 0:
                break
            chosen.append(upload)
            needed -= upload._counted
        if needed > 0:
            return False
        for upload in chosen:
            upload._is_evicted = True
            upload.release()
            upload._interrupt(_evicted())
        return True


def _evicted() -> Overloaded:
    return Overloaded("The router is at its limit for the bodies of open requests, and this upload was the oldest")
