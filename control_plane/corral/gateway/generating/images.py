"""A chat request's images: fetched, checked and preprocessed."""

import asyncio
import os
from collections.abc import Awaitable, Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial

from msgspec import Struct

from corral.domain.errors import InvalidRequest
from corral.domain.images import ImageSettings
from corral.domain.workers import ServedModel
from corral.engines.base import Unsupported
from corral.gateway.generating.messages import ImagePart, image_parts
from corral.gateway.request import decode_body, may_have_images
from corral.gateway.threads import run_by_size, run_in
from corral.prompts.images.base import BadImage, CannotPreprocess, LoadedImage, Processor
from corral.prompts.images.cache import ImageCache
from corral.prompts.images.sources import Fetcher, is_web_url, read_data_url
from corral.prompts.template import Message
from corral.prompts.tokenizer import Tokenizer
from corral.routing.tasks import run_all

# Each may hold a whole decoded image.
_MOST_THREADS = 4
_SMALL_IMAGE_PIXELS = 4_000_000


class _Chat(Struct):
    messages: list[Message]


class ImageLoader:
    def __init__(self, settings: ImageSettings) -> None:
        self._settings = settings
        self._fetcher = Fetcher(settings)
        self._cache = ImageCache(settings.image_cache_mb << 20)
        # Their own threads, so that long text prompts never wait behind images, nor small images behind large ones.
        self._thread_count = min(os.cpu_count() or 1, _MOST_THREADS)
        self._small_threads = ThreadPoolExecutor(self._thread_count, "corral-images")
        self._large_threads = ThreadPoolExecutor(self._thread_count, "corral-large-images")

    async def load(
        self,
        body: bytes,
        model: ServedModel,
        tokenizer: Tokenizer,
        max_tiles: int | None,
        fetched: dict[str, bytes],
        on_bytes: Callable[[int], None] | None = None,
        admit: Callable[[], Awaitable[None]] | None = None,
    ) -> Sequence[LoadedImage]:
        """The images of a chat request, in order. `fetched` keeps the files by URL for the request's next attempt.

        `on_bytes` is told of what is fetched as it arrives, and `admit` is awaited before anything is decoded.
        """
        parts = await run_by_size(len(body), partial(self._find_parts, body))
        if not parts:
            return ()
        processor = await run_by_size(0, partial(_find_processor, model, tokenizer, parts[0].place))
        missing = {part.url: part for part in reversed(parts) if is_web_url(part.url) and part.url not in fetched}
        await run_all([self._fetch(part, fetched, on_bytes) for part in missing.values()])
        if admit:
            await admit()
        # The rest queue later, so that other requests' images get a turn.
        turns = asyncio.Semaphore(self._thread_count)
        tokens = 0

        async def load_one(part: ImagePart) -> LoadedImage:
            nonlocal tokens
            async with turns:
                image = await self._process(part, fetched.get(part.url), processor, max_tiles)
            tokens += image.placeholder_count
            # Small files can hold huge images, so a hopeless request is stopped before they are all in memory.
            if model.context_length and tokens > model.context_length:
                raise InvalidRequest(
                    f"The images alone have {tokens} tokens or more, "
                    f"but the model's context length is {model.context_length} tokens",
                    code="context_length_exceeded",
                    param="messages",
                )
            return image

        return await run_all([load_one(part) for part in parts])

    async def close(self) -> None:
        for threads in (self._small_threads, self._large_threads):
            threads.shutdown(wait=False, cancel_futures=True)
        await self._fetcher.close()

    def _find_parts(self, body: bytes) -> list[ImagePart]:
        if not may_have_images(body):
            return []
        parts, most = image_parts(decode_body(body, _Chat).messages), self._settings.max_images
        if len(parts) > most:
            message = f"The request has {len(parts)} images, over the limit of {most} (--max-images)"
            raise InvalidRequest(message, code="too_many_images", param=parts[most].place)
        return parts

    async def _fetch(self, part: ImagePart, fetched: dict[str, bytes], on_bytes: Callable[[int], None] | None) -> None:
        with _naming(part):
            fetched[part.url] = await self._fetcher.fetch(part.url, on_bytes)

    async def _process(
        self, part: ImagePart, file: bytes | None, processor: Processor, max_tiles: int | None
    ) -> LoadedImage:
        settings = self._settings

        def load(data: bytes, max_pixels: int) -> LoadedImage:
            from corral.prompts.images.loading import load_image  # late, as it loads NumPy and Pillow

            return load_image(data, processor, part.detail, max_tiles, max_pixels, self._cache)

        with _naming(part):
            if file is None:
                file = await run_by_size(len(part.url), partial(read_data_url, part.url, settings.max_image_bytes))
            try:
                most = min(settings.max_image_pixels, _SMALL_IMAGE_PIXELS)
                return await run_in(self._small_threads, partial(load, file, most))
            except BadImage as error:
                if error.code != "image_too_large":
                    raise
            return await run_in(self._large_threads, partial(load, file, settings.max_image_pixels))


def _find_processor(model: ServedModel, tokenizer: Tokenizer, place: str) -> Processor:
    from corral.prompts.images.families import find_processor  # late, as it loads NumPy and Pillow

    try:
        return find_processor(tokenizer, model.takes_images)
    except CannotPreprocess as error:
        raise Unsupported(f"{place} is an image, but the model {model.id!r} {error}", param=place) from None


@contextmanager
def _naming(part: ImagePart) -> Iterator[None]:
    try:
        yield
    except BadImage as error:
        raise InvalidRequest(f"The image in {part.place} {error}", code=error.code, param=part.place) from None
