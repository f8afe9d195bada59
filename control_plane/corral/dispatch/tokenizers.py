"""Loading stored tokenizers. All of a process's users share one copy of each."""

import asyncio
import logging
from collections.abc import Awaitable, Callable
from weakref import WeakValueDictionary

from corral.prompts import bundle
from corral.prompts.tokenizer import Tokenizer

log = logging.getLogger(__name__)


class Tokenizers:
    def __init__(self, fetch_bundle: Callable[[str], Awaitable[bytes]]) -> None:
        self._fetch_bundle = fetch_bundle
        self._in_use: WeakValueDictionary[str, Tokenizer] = WeakValueDictionary()
        self._loading = asyncio.Lock()

    async def get(self, content_hash: str) -> Tokenizer | None:
        """It stays loaded for as long as someone keeps it. None if it no longer loads."""
        if tokenizer := self._in_use.get(content_hash):
            return tokenizer
        async with self._loading:
            return self._in_use.get(content_hash) or await self._load(content_hash)

    async def _load(self, content_hash: str) -> Tokenizer | None:
        files = bundle.unpack(await self._fetch_bundle(content_hash))
        try:
            self._in_use[content_hash] = tokenizer = await asyncio.to_thread(Tokenizer, files)
        except bundle.TokenizerError as error:
            # It loaded when it was stored, but libraries change. Other models must go on being routed.
            log.error("The stored tokenizer %s no longer loads: %s", content_hash, error)
            return None
        return tokenizer
