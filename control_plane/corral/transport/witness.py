"""Finding dead HTTP/1.1 connections. One that waits for an answer cannot be pinged, so another is pinged for it."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from contextlib import closing, suppress

from corral.domain.engine_errors import EngineError, TransportError
from corral.transport import liveness
from corral.transport.http1 import Response

# So that no middlebox drops the witness alone, for being idle.
_MAX_IDLE_SECS = 20
# Pings follow new connections at once, but only so many in a row.
_BURST, _PAUSE_AFTER_BURST_SECS = 16, 0.1
_MAX_RESPONSE_BYTES = 1 << 20


class Witness:
    """A spare connection to one origin. If it dies, so did the connections that were open when it last worked.

    It lasts while it has connections to watch, or until a ping is late. Then `hand_over` takes those that it has
    not found dead.
    """

    def __init__(
        self, connect: Callable[[], Awaitable[Response]], ping: bytes, hand_over: Callable[[Response], None]
    ) -> None:
        self.takes_more = True
        self._connect = connect
        self._ping = ping
        self._hand_over = hand_over
        self._watched: set[Response] = set()
        self._worked_at = 0.0
        self._has_news = asyncio.Event()
        self._rounds = 0
        self._task = asyncio.create_task(self._run())

    def watch(self, response: Response) -> None:
        self._watched.add(response)
        response.on_close = self._forget
        self._has_news.set()

    def close(self) -> None:
        self.takes_more = False
        self._task.cancel()

    def _forget(self, response: Response) -> None:
        self._watched.discard(response)
        if not self._watched:
            self.close()

    async def _run(self) -> None:
        while self.takes_more:
            began = time.monotonic()
            try:
                own = await self._connect()
            except TransportError:
                await asyncio.sleep(liveness.CHECK_SECS)
                continue
            self._worked_at, own.on_close = began, lambda _: self._has_news.set()
            with closing(own):
                await self._ping_until_closed(own)

    async def _ping_until_closed(self, own: Response) -> None:
        while self.takes_more:
            await self._wait_for_news()
            if not own.is_open:
                return
            if not self._needs_ping():
                continue
            own.write(self._ping, b"")
            asked_at, answer = own.active_at, asyncio.create_task(_read_answer(own))
            try:
                if not await liveness.is_answered(answer, liveness.PING_SECS):
                    await self._settle(answer, asked_at)
                elif answer.result():
                    self._worked_at = asked_at
                else:
                    return
            finally:
                answer.cancel()

    async def _wait_for_news(self) -> None:
        self._rounds += 1
        if self._rounds > _BURST:
            await asyncio.sleep(_PAUSE_AFTER_BURST_SECS)
        try:
            async with asyncio.timeout(liveness.CHECK_SECS):
                await self._has_news.wait()
        except TimeoutError:
            self._rounds = 0
        self._has_news.clear()

    def _needs_ping(self) -> bool:
        now = time.monotonic()
        if now - self._worked_at > _MAX_IDLE_SECS:
            return True
        silent_since = now - liveness.CHECK_SECS
        # Without a ping just after it opens, a connection could have come before the witness died, or after.
        return any(
            one.opened_at > self._worked_at or (one.is_waiting and max(one.active_at, self._worked_at) < silent_since)
            for one in self._watched
        )

    async def _settle(self, answer: asyncio.Task[bool], asked_at: float) -> None:
        self.takes_more = False
        for response in [one for one in self._watched if one.is_idle]:
            response.close()
        suspects = list(self._watched)
        is_dead = await liveness.is_dead(answer, self._ping_anew)
        # What a slow client reads may have come long before.
        alive = {one for one in suspects if one.active_at > asked_at + liveness.PING_SECS and not one.was_paused}
        # One that is as old as the witness's last answer, and still carries data, shows that the witness died alone.
        is_dead &= not any(one.opened_at <= self._worked_at for one in alive)
        for response in list(self._watched):
            # A newer one that is silent may have opened just before the fault. A needless retry is better than a hang.
            if is_dead and response not in alive:
                response.fail(liveness.dead_connection())
            else:
                self._hand_over(response)

    async def _ping_anew(self) -> None:
        with closing(await self._connect()) as response:
            await response.send(self._ping, b"")


async def _read_answer(response: Response) -> bool:
    """Whether it came, and the connection can be used again."""
    with suppress(EngineError):
        await response.read_head()
        await response.read(_MAX_RESPONSE_BYTES)
        return response.is_reusable
    return False
