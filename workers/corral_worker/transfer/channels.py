"""One gRPC channel for each source, kept while it works."""

import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass

import grpc

IDLE_SECS = 60.0
OPTIONS = (
    ("grpc.enable_http_proxy", 0),
    # Or a new channel would inherit the old one's connection, and its wait before the next attempt.
    ("grpc.use_local_subchannel_pool", 1),
)


@dataclass
class Shared:
    channel: grpc.aio.Channel
    users: int = 0
    last_used: float = 0.0


class Channels:
    def __init__(self) -> None:
        self._current: dict[str, Shared] = {}

    @asynccontextmanager
    async def use(self, address: str) -> AsyncIterator[grpc.aio.Channel]:
        """After an error, later users get a new channel, so a source that comes back is reached at once."""
        if address not in self._current:
            await self._close_idle()
        if address not in self._current:
            self._current[address] = Shared(grpc.aio.insecure_channel(f"dns:///{address}", OPTIONS))
        shared = self._current[address]
        shared.users += 1
        try:
            yield shared.channel
        except Exception:
            if self._current.get(address) is shared:
                del self._current[address]
            raise
        finally:
            shared.users -= 1
            shared.last_used = time.monotonic()
            if not shared.users and self._current.get(address) is not shared:
                await shared.channel.close()

    async def close(self) -> None:
        """A channel that is in use is closed by its last user."""
        all_shared, self._current = self._current.values(), {}
        for shared in all_shared:
            if not shared.users:
                await shared.channel.close()

    async def _close_idle(self) -> None:
        since = time.monotonic() - IDLE_SECS
        idle = [address for address, shared in self._current.items() if not shared.users and shared.last_used < since]
        for shared in [self._current.pop(address) for address in idle]:
            await shared.channel.close()
