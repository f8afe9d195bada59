"""Preprocessed images that were used lately."""

import threading
from collections import OrderedDict
from collections.abc import Hashable

from corral.prompts.images.base import Processed

# What an entry takes besides its pixels, so that tiny images are bounded too.
_ENTRY_BYTES = 2048


class ImageCache:
    """Safe to use from several threads."""

    def __init__(self, max_bytes: int) -> None:
        self._max_bytes = max_bytes
        self._bytes = 0
        self._entries: OrderedDict[Hashable, Processed] = OrderedDict()
        self._lock = threading.Lock()

    def get(self, key: Hashable) -> Processed | None:
        with self._lock:
            if key in self._entries:
                self._entries.move_to_end(key)
            return self._entries.get(key)

    def put(self, key: Hashable, image: Processed) -> None:
        with self._lock:
            if key in self._entries or _size(image) > self._max_bytes:
                return
            self._entries[key] = image
            self._bytes += _size(image)
            while self._bytes > self._max_bytes:
                self._bytes -= _size(self._entries.popitem(last=False)[1])


def _size(image: Processed) -> int:
    return len(image.pixels.data) + _ENTRY_BYTES
