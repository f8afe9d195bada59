"""Redis pub/sub as the carrier of routers' hints. What cannot be sent now is dropped, since it would be out of date."""

import asyncio
import logging
from collections import deque
from collections.abc import Callable, Coroutine
from contextlib import suppress
from typing import Any, NoReturn

from redis.asyncio import Redis

from corral.jobs.redis_link import CLOSE_SECS, CONNECTION_ERRORS, RECONNECT_SECS
from corral.jobs.redis_url import TIMEOUT_SECS, open_pool

log = logging.getLogger(__name__)

_MAX_UNSENT = 1000


class RedisHints:
    def __init__(self, url: str, own_id: str, on_message: Callable[[bytes], None]) -> None:
        pool = open_pool(url)
        self._redis, self._own_id, self._on_message = Redis(connection_pool=pool), own_id, on_message
        # Channels are not divided by database, as keys are.
        self._channel = f"corral:hints:{pool.connection_kwargs.get('db', 0)}"
        self._unsent: deque[tuple[str, bytes]] = deque(maxlen=_MAX_UNSENT)
        self._has_unsent = asyncio.Event()

    def send(self, message: bytes, to: str | None) -> None:
        self._unsent.append((f"{self._channel}:{to}" if to else self._channel, message))
        self._has_unsent.set()

    def loops(self) -> list[Coroutine[Any, Any, NoReturn]]:
        return [self._reconnecting(self._send), self._reconnecting(self._listen)]

    async def close(self) -> None:
        with suppress(*CONNECTION_ERRORS):
            async with asyncio.timeout(CLOSE_SECS):
                await self._redis.connection_pool.disconnect()

    async def _reconnecting(self, work: Callable[[], Coroutine[Any, Any, None]]) -> NoReturn:
        while True:
            try:
                await work()
            except CONNECTION_ERRORS:
                pass  # the link that wakes job runners logs the outage
            except Exception:
                log.exception("The exchange of hints through Redis failed")
            await asyncio.sleep(RECONNECT_SECS)
            self._unsent.clear()

    async def _send(self) -> None:
        while True:
            await self._has_unsent.wait()
            self._has_unsent.clear()
            while self._unsent:
                await self._redis.publish(*self._unsent.popleft())

    async def _listen(self) -> None:
        async with self._redis.pubsub() as subscription:
            await subscription.subscribe(self._channel, f"{self._channel}:{self._own_id}")
            # This router's own heartbeats come back too, so silence means that the connection is dead.
            while message := await subscription.get_message(timeout=TIMEOUT_SECS + 1):
                if message["type"] == "message":
                    self._on_message(message["data"])
