"""Keeping HTTP/1.1 connections open, and reusing them."""

import asyncio
import math
import time
from collections import deque
from contextlib import suppress
from functools import partial

from corral.domain.address import Address
from corral.domain.engine_errors import NotDelivered, TransportError
from corral.transport.http1 import ClosedUnanswered, Response
from corral.transport.sockets import connect
from corral.transport.tls import SYSTEM_TLS, ClientTls
from corral.transport.witness import Witness

# Shorter than the 5 s after which uvicorn, and so most engines, close an idle connection.
_KEEP_ALIVE_SECS = 4
# Half of a probe's default timeout.
_HEDGE_SECS = 1.5


class _Origin:
    """The connections to one scheme, host and port."""

    def __init__(self, address: Address, tls: ClientTls) -> None:
        self._address = address
        self._tls = tls
        # Apart, so that an origin that gets only probes needs no witness.
        self._idle_watched: deque[Response] = deque()
        self._idle_unwatched: deque[Response] = deque()
        self._witness: Witness | None = None
        self._is_closed = False

    async def request(self, head: bytes, body: bytes, ping: bytes | None) -> Response:
        idle, closed = self._idle_watched if ping else self._idle_unwatched, None
        while idle:
            response = idle.pop()
            if response.is_open and time.monotonic() - response.idle_since < _KEEP_ALIVE_SECS:
                try:
                    if not ping:
                        return await self._send_hedged(response, head, body)
                    await response.send(head, body)
                    return response
                except ClosedUnanswered as error:  # the engine may have closed it just as it was picked
                    closed = error
                    break
            response.close()
        try:
            return await self._send_anew(head, body, ping)
        except NotDelivered as error:
            # Then the engine may have died of the request.
            raise TransportError(f"{closed.message}; {error.message}") if closed else error from None

    def close_idle(self, before: float = math.inf) -> None:
        for idle in (self._idle_watched, self._idle_unwatched):
            while idle and idle[0].idle_since < before:
                idle.popleft().close()

    def close(self) -> None:
        self._is_closed = True
        self.close_idle()
        if self._witness:
            self._witness.close()

    async def _connect(self, idle: deque[Response]) -> Response:
        return await connect(lambda: Response(idle), self._address, self._tls)

    async def _send_anew(self, head: bytes, body: bytes, ping: bytes | None) -> Response:
        response = await self._connect(self._idle_watched if ping else self._idle_unwatched)
        if ping:
            self._watch(ping, response)
            try:
                await asyncio.sleep(0)  # the witness goes first, so that a request that arrives is already watched
            except BaseException:
                response.close()
                raise
        await response.send(head, body)
        return response

    def _watch(self, ping: bytes, response: Response) -> None:
        if self._is_closed or not response.is_open:
            return
        if not (self._witness and self._witness.takes_more):
            self._witness = Witness(partial(self._connect, self._idle_unwatched), ping, partial(self._watch, ping))
        self._witness.watch(response)

    async def _send_hedged(self, kept: Response, head: bytes, body: bytes) -> Response:
        """If the kept connection is slow to answer, a new one is asked too, and the first answer counts."""
        try:
            kept.write(head, body)
            with suppress(TimeoutError):
                async with asyncio.timeout(_HEDGE_SECS):
                    await kept.read_head()
                return kept
            self.close_idle()
            return await self._race(kept, head, body)
        except BaseException:
            kept.close()
            self.close_idle()
            raise

    async def _race(self, kept: Response, head: bytes, body: bytes) -> Response:
        old, new = asyncio.create_task(kept.read_head()), asyncio.create_task(self._send_anew(head, body, None))
        winner = kept
        try:
            await asyncio.wait([old, new], return_when=asyncio.FIRST_COMPLETED)
            if _has_succeeded(new):
                winner = new.result()
                kept.close()
            else:
                await old
            return winner
        finally:
            if _has_succeeded(new) and winner is kept:
                new.result().close()
            old.cancel()
            new.cancel()


def _has_succeeded(task: asyncio.Task[Response]) -> bool:
    return task.done() and not task.cancelled() and task.exception() is None


class Connections:
    """The connections to every engine."""

    def __init__(self, tls: ClientTls = SYSTEM_TLS) -> None:
        self._tls = tls
        self._origins: dict[tuple[str | None, str, int], _Origin] = {}
        self._sweep: asyncio.TimerHandle | None = None

    async def request(self, address: Address, head: bytes, body: bytes, ping: bytes | None = None) -> Response:
        """The caller must release the response.

        `ping` is a cheap request, with which a witness finds out if the connection dies. A request without one must be
        safe to send twice, and have a deadline.
        """
        key = address.scheme, address.host, address.port
        if not (origin := self._origins.get(key)):
            origin = self._origins[key] = _Origin(address, self._tls)
            if self._sweep is None:
                self._close_stale()
        return await origin.request(head, body, ping)

    def close(self) -> None:
        if self._sweep:
            self._sweep.cancel()
        for origin in self._origins.values():
            origin.close()

    def _close_stale(self) -> None:
        oldest = time.monotonic() - _KEEP_ALIVE_SECS
        for origin in self._origins.values():
            origin.close_idle(oldest)
        self._sweep = asyncio.get_running_loop().call_later(_KEEP_ALIVE_SECS, self._close_stale)
