"""A chat request's images: fetched, checked and preprocessed."""

import asyncio
import os
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from math import prod
from typing import Self

from corral.dispatch.admission import Admission, Slot
from corral.dispatch.concurrency import run_all
from corral.domain.engine_errors import Unsupported
from corral.domain.errors import InvalidRequest
from corral.domain.images import Image, ImageSettings
from corral.domain.workers import ServedModel
from corral.engines.inference import TensorTransport
from corral.gateway.generation.messages import ImagePart
from corral.gateway.generation.prompts import Preprocessor
from corral.gateway.threads import run_by_size, run_in
from corral.multimodal.base import BadImage, CannotPreprocess, LoadedImage, Processor
from corral.multimodal.cache import ImageCache
from corral.multimodal.fetch import Fetcher, is_web_url, read_data_url
from corral.prompts.tokenizer import Tokenizer
from corral.telemetry.context import RequestContext

# Each may hold a whole decoded image.
_MAX_THREADS = 4
_SMALL_IMAGE_PIXELS = 4_000_000
_MAX_COPIES = 256


class ImageLoader:
    """What all requests with images share. Pixels take far more memory than text, so `slots` limits such requests."""

    def __init__(self, settings: ImageSettings, slots: Admission, transport: TensorTransport, message_mb: int) -> None:
        self.settings, self.slots, self.transport, self._message_mb = settings, slots, transport, message_mb
        self.fetcher = Fetcher(settings)
        self._cache = ImageCache(settings.image_cache_mb << 20)
        # Their own threads, so that long text prompts never wait behind images, nor small images behind large ones.
        self.thread_count = min(os.cpu_count() or 1, _MAX_THREADS)
        self._small_threads = ThreadPoolExecutor(self.thread_count, "corral-images")
        self._large_threads = ThreadPoolExecutor(self.thread_count, "corral-large-images")

    def check_copies(self, images: Sequence[Image], choices: int) -> None:
        """Each choice sends the pixels again, and together they may take no more than one message may."""
        megabytes = choices * sum(4 * prod(image.pixels.shape) for image in images) >> 20
        if choices > 1 and (megabytes >= self._message_mb or choices * len(images) > _MAX_COPIES):
            message = (
                f"Each of the {choices} choices needs its own copy of the images, {megabytes} MiB in all. A request "
                f"may have {_MAX_COPIES} copies, of under {self._message_mb} MiB (--grpc-max-message-mb)"
            )
            raise InvalidRequest(message, code="request_too_large", param="n")

    async def close(self) -> None:
        for threads in (self._small_threads, self._large_threads):
            threads.shutdown(wait=False, cancel_futures=True)
        await self.fetcher.close()

    async def process(
        self, part: ImagePart, file: bytes | None, processor: Processor, max_tiles: int | None
    ) -> LoadedImage:
        settings = self.settings

        def load(data: bytes, max_pixels: int) -> LoadedImage:
            return self._cache.load(data, processor, part.detail, max_tiles, max_pixels)

        with _naming(part):
            if file is None:
                file = await run_by_size(len(part.url), partial(read_data_url, part.url, settings.max_image_bytes))
            try:
                limit = min(settings.max_image_pixels, _SMALL_IMAGE_PIXELS)
                return await run_in(self._small_threads, partial(load, file, limit))
            except BadImage as error:
                if error.code != "image_too_large":
                    raise
            return await run_in(self._large_threads, partial(load, file, settings.max_image_pixels))


class RequestImages:
    """One request's images. It holds a slot from when their files are fetched until it queues or has a token."""

    def __init__(self, loader: ImageLoader, context: RequestContext, on_bytes: Callable[[int], None]) -> None:
        """`on_bytes` is told the size of what is fetched, as it arrives."""
        self.loader, self._slot = loader, Slot(loader.slots, context)
        self._on_bytes = on_bytes
        #: The files by URL, kept for the request's next attempt.
        self._fetched: dict[str, bytes] = {}
        #: Of the pixels that it has loaded.
        self.size = 0

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._slot.end()

    async def load(
        self, parts: Sequence[ImagePart], preprocessor: Preprocessor, max_tiles: int | None
    ) -> Sequence[LoadedImage]:
        loader, model, fetched, limit = self.loader, preprocessor.model, self._fetched, self.loader.settings.max_images
        if not parts:
            return ()
        if len(parts) > limit:
            message = f"The request has {len(parts)} images, over the limit of {limit} (--max-images)"
            raise InvalidRequest(message, code="too_many_images", param=parts[limit].place)
        processor = await run_by_size(0, partial(_find_processor, model, preprocessor.tokenizer, parts[0].place))
        missing = {part.url: part for part in reversed(parts) if is_web_url(part.url) and part.url not in fetched}
        await run_all([self._fetch(part) for part in missing.values()])
        await self._slot.take(0)
        # The rest queue later, so that other requests' images get a turn.
        turns = asyncio.Semaphore(loader.thread_count)
        tokens = 0

        async def load_one(part: ImagePart) -> LoadedImage:
            nonlocal tokens
            async with turns:
                image = await loader.process(part, fetched.get(part.url), processor, max_tiles)
            tokens += image.placeholder_count
            # Small files can hold huge images, so a request that cannot fit is stopped before they are all in memory.
            if model.context_length and tokens > model.context_length:
                raise InvalidRequest(
                    f"The images alone have {tokens} tokens or more, "
                    f"but the model's context length is {model.context_length} tokens",
                    code="context_length_exceeded",
                    param="messages",
                )
            return image

        images = await run_all([load_one(part) for part in parts])
        self.size = sum(len(image.processed.pixels.data) for image in images)
        return images

    def release_slot(self) -> None:
        self._slot.give_back()

    async def _fetch(self, part: ImagePart) -> None:
        with _naming(part):
            self._fetched[part.url] = await self.loader.fetcher.fetch(part.url, self._on_bytes)


def _find_processor(model: ServedModel, tokenizer: Tokenizer, place: str) -> Processor:
    from corral.multimodal.processors import find_processor  # late, as it loads NumPy and Pillow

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
