"""A limit on the bytes that all open requests hold together: their bodies, and the images fetched for them."""

from corral.routing.admission import Overloaded

_MIN_LIMIT_BYTES = 1 << 30
_LARGEST_BODIES = 16
# Requests up to this size are always taken.
_FREE_BYTES = 256 << 10
# Requests past this size may fill only half, so that they leave room for the others.
_LARGE_BYTES = 16 << 20


class MemoryLimit:
    def __init__(self, max_body_bytes: int) -> None:
        self.limit = max(_MIN_LIMIT_BYTES, _LARGEST_BODIES * max_body_bytes)
        self.used = 0


class RequestMemory:
    """One request's share. Bytes count as they arrive, so a client that only declares a size holds nothing."""

    def __init__(self, shared: MemoryLimit) -> None:
        self._shared = shared
        self._size = 0
        self._counted = 0

    def add(self, size: int) -> None:
        self._size += size
        if self._size <= _FREE_BYTES:
            return
        shared, new = self._shared, self._size - self._counted
        limit = shared.limit // 2 if self._size > _LARGE_BYTES else shared.limit
        if shared.used + new > limit:
            raise Overloaded(f"The router is at its limit of {limit >> 20} MiB for the bodies of open requests")
        shared.used += new
        self._counted = self._size

    def release(self) -> None:
        self._shared.used -= self._counted
        self._size = self._counted = 0
