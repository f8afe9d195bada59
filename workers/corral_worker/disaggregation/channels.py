"""A receiver's pool of gRPC channels, one per sender."""

import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass

import grpc

IDLE_SECS = 60.0
OPTIONS = (
    ("grpc.enable_http_proxy", 0),
    # Otherwise a new channel inherits the old one's subchannel, and with it the reconnect backoff.
    ("grpc.use_local_subchannel_pool", 1),
)


@dataclass
class _Entry:
    channel: grpc.aio.Channel
    users: int = 0
    last_used: float = 0.0


class ChannelPool:
    def __init__(self) -> None:
        self._current: dict[str, _Entry] = {}

    @asynccontextmanager
    async def use(self, address: str) -> AsyncIterator[grpc.aio.Channel]:
        """After an error, later users get a new channel, so that a restarted sender is reached at once."""
        if address not in self._current:
            await self._close_idle()
        if address not in self._current:
            self._current[address] = _Entry(grpc.aio.insecure_channel(f"dns:///{address}", OPTIONS))
        entry = self._current[address]
        entry.users += 1
        try:
            yield entry.channel
        except Exception:
            if self._current.get(address) is entry:
                del self._current[address]
            raise
        finally:
            entry.users -= 1
            entry.last_used = time.monotonic()
            if not entry.users and self._current.get(address) is not entry:
                await entry.channel.close()

    async def close(self) -> None:
        """A channel that is in use is closed by its last user."""
        entries, self._current = self._current.values(), {}
        for entry in entries:
            if not entry.users:
                await entry.channel.close()

    async def _close_idle(self) -> None:
        since = time.monotonic() - IDLE_SECS
        idle = [address for address, entry in self._current.items() if not entry.users and entry.last_used < since]
        for entry in [self._current.pop(address) for address in idle]:
            await entry.channel.close()
