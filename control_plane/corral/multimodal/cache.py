"""Preprocessing images through an LRU cache."""

import threading
from collections.abc import Hashable
from contextlib import suppress

from blake3 import blake3
from cachetools import LRUCache

from corral.multimodal.base import Detail, LoadedImage, Processed, Processor

# Added to each entry's size, so that the number of tiny images is bounded too.
_OVERHEAD_BYTES = 2048


class ImageCache:
    """Thread-safe."""

    def __init__(self, max_bytes: int) -> None:
        self._entries: LRUCache[Hashable, Processed] = LRUCache(max_bytes, getsizeof=_size)
        self._lock = threading.Lock()

    def load(
        self, file: bytes, processor: Processor, detail: Detail, max_tiles: int | None, max_pixels: int
    ) -> LoadedImage:
        """Decode and preprocess the file, unless the result is cached."""
        from corral.multimodal.decoding import decode  # late, as it loads NumPy and Pillow

        digest = blake3(file).hexdigest()
        key = (digest, processor, detail, max_tiles if detail == "auto" else None)
        with self._lock:
            processed = self._entries.get(key)
        if processed is None:
            processed = processor.process(decode(file, max_pixels), detail, max_tiles)
            with self._lock, suppress(ValueError):  # it is larger than the whole cache
                self._entries[key] = processed
        # With no variant this is SMG's hash, so workers that serve both routers cache an image once.
        content_hash = blake3((digest + processed.variant).encode()).digest()
        return LoadedImage(content_hash, file, processor.special_tokens, processed)


def _size(image: Processed) -> int:
    return len(image.pixels.data) + _OVERHEAD_BYTES
