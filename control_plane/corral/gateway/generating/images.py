"""A chat request's images: fetched, checked and preprocessed."""

import asyncio
import os
import re
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any, TypeVar

from msgspec import Struct

from corral.domain.errors import InvalidRequest
from corral.domain.images import ImageSettings
from corral.domain.workers import ServedModel
from corral.engines.base import Unsupported
from corral.gateway.generating.messages import ImagePart, image_parts
from corral.gateway.request import decode_body
from corral.prompts.images.base import BadImage, CannotPreprocess, LoadedImage, Processor
from corral.prompts.images.cache import ImageCache
from corral.prompts.images.sources import Fetcher, is_web_url, read_data_url
from corral.prompts.template import Message
from corral.prompts.tokenizer import Tokenizer
from corral.routing.tasks import run_all

T = TypeVar("T")

# Each may hold a whole decoded image.
_MOST_THREADS = 4
_IMAGE_TYPE = re.compile(rb'"type"\s*:\s*"image(?:_url)?"')
# JSON may spell any letter of those words as an escape.
_ESCAPED_LETTER = re.compile(rb"\\u00(?:5[fF]|6[1579cCdD]|7[02459])")


class _Chat(Struct):
    messages: list[Message]


def may_have_images(body: bytes) -> bool:
    """Of a chat or a Messages request. False is certain; True is not."""
    return bool((b'"image' in body and _IMAGE_TYPE.search(body)) or (b"\\" in body and _ESCAPED_LETTER.search(body)))


class ImageLoader:
    def __init__(self, settings: ImageSettings) -> None:
        self._settings = settings
        self._fetcher = Fetcher(settings)
        self._cache = ImageCache(settings.image_cache_mb << 20)
        # Its own threads, so that long text prompts never wait behind images.
        self._threads = ThreadPoolExecutor(min(os.cpu_count() or 1, _MOST_THREADS), "corral-images")

    async def load(
        self, body: bytes, model: ServedModel, tokenizer: Tokenizer, max_tiles: int | None, fetched: dict[str, bytes]
    ) -> Sequence[LoadedImage]:
        """The images of a chat request, in order. `fetched` keeps the files by URL for the request's next attempt."""
        parts = await asyncio.to_thread(self._find_parts, body)
        if not parts:
            return ()
        processor = await asyncio.to_thread(_find_processor, model, tokenizer, parts[0].place)
        missing = {part.url: part for part in reversed(parts) if is_web_url(part.url) and part.url not in fetched}
        await run_all([self._fetch(part, fetched) for part in missing.values()])
        tokens = 0

        async def load_one(part: ImagePart) -> LoadedImage:
            nonlocal tokens
            image = await self._in_thread(self._process, part, fetched.get(part.url), processor, max_tiles)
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
        self._threads.shutdown(wait=False, cancel_futures=True)
        await self._fetcher.close()

    def _find_parts(self, body: bytes) -> list[ImagePart]:
        parts, most = image_parts(decode_body(body, _Chat).messages), self._settings.max_images
        if len(parts) > most:
            message = f"The request has {len(parts)} images, over the limit of {most} (--max-images)"
            raise InvalidRequest(message, code="too_many_images", param=parts[most].place)
        return parts

    async def _fetch(self, part: ImagePart, fetched: dict[str, bytes]) -> None:
        with _naming(part):
            fetched[part.url] = await self._fetcher.fetch(part.url)

    def _process(self, part: ImagePart, file: bytes | None, processor: Processor, max_tiles: int | None) -> LoadedImage:
        from corral.prompts.images.loading import load_image  # late, as it loads NumPy and Pillow

        with _naming(part):
            file = read_data_url(part.url, self._settings.max_image_bytes) if file is None else file
            return load_image(file, processor, part.detail, max_tiles, self._settings.max_image_pixels, self._cache)

    async def _in_thread(self, work: Callable[..., T], *args: Any) -> T:
        return await asyncio.get_running_loop().run_in_executor(self._threads, work, *args)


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
