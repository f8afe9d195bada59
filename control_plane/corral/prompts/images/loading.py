"""From an image file to what a model takes, by way of the cache."""

from blake3 import blake3

from corral.prompts.images.base import Detail, LoadedImage, Processor
from corral.prompts.images.cache import ImageCache
from corral.prompts.images.decoding import decode


def load_image(
    file: bytes, processor: Processor, detail: Detail, max_tiles: int | None, max_pixels: int, cache: ImageCache
) -> LoadedImage:
    digest = blake3(file).hexdigest()
    key = (digest, processor, detail, max_tiles if detail == "auto" else None)
    processed = cache.get(key)
    if processed is None:
        processed = processor.process(decode(file, max_pixels), detail, max_tiles)
        cache.put(key, processed)
    # With no variant this is SMG's hash, so workers that serve both routers cache an image once.
    content_hash = blake3((digest + processed.variant).encode()).digest()
    return LoadedImage(content_hash, file, processor.marks, processed)
