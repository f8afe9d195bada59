"""Exchanging a router's claims on the keys' limits for quotas, through the database and off the requests' path."""

import asyncio
import time
from collections.abc import Collection, Mapping
from contextlib import suppress
from typing import NoReturn, Protocol

from corral.domain.keys import Limits
from corral.domain.quotas import Claim, Grant
from corral.jobs.periodic import repeat
from corral.store import quotas
from corral.store.calls import StoreUnavailable
from corral.store.database import Database

_EXCHANGE_SECS, _WHILE_WAITING_SECS, _IDLE_SECS = 0.25, 0.03, 1.0
_CUT_OFF_SECS = 1.0
# A claim is stamped as its transaction begins, and shows only once that commits.
_OVERLAP_SECS = 1.0
# A claim of a router that has left runs out with no write to tell of it.
_EXCHANGE_ALL_SECS = 5.0


class Limiter(Protocol):
    wants_exchange: asyncio.Event
    routers: int
    is_cut_off: bool

    @property
    def has_limits(self) -> bool: ...

    @property
    def has_news(self) -> bool: ...

    @property
    def has_waiting(self) -> bool: ...

    def cut_off(self) -> None: ...

    def claims(self, changed_elsewhere: Collection[str] | None) -> dict[str, tuple[Limits, Claim]]: ...

    def take_grants(self, claims: Mapping[str, tuple[Limits, Claim]], grants: Mapping[str, Grant]) -> None: ...


class QuotaSync:
    def __init__(self, database: Database, router_id: str, limiter: Limiter) -> None:
        self._database, self._router_id, self._limiter = database, router_id, limiter
        self._routers: set[str] = set()
        self._read_at = self._all_at = self._exchanged_at = 0.0

    async def run(self) -> NoReturn:
        await repeat(self._exchange_while_needed, _EXCHANGE_SECS, self._limiter.wants_exchange)

    async def exchange(self) -> None:
        limiter = self._limiter
        # A call that hangs cuts the router off as surely as one that fails.
        late = asyncio.get_running_loop().call_later(_CUT_OFF_SECS, limiter.cut_off)
        try:
            await self._exchange()
            limiter.is_cut_off = False
        except StoreUnavailable:
            limiter.cut_off()
            raise
        finally:
            late.cancel()

    async def exchange_last(self) -> None:
        """What a router has used goes on counting after it has stopped."""
        with suppress(StoreUnavailable):
            if self._limiter.has_limits:
                await self.exchange()

    async def _exchange_while_needed(self) -> None:
        # A new key's first share depends on the number of routers, so that is kept current even with no limits.
        is_shared = self._limiter.has_limits and len(self._routers) > 1
        is_early = time.monotonic() - self._exchanged_at < _IDLE_SECS
        if is_early and not (is_shared or self._limiter.has_news or self._limiter.has_waiting):
            return
        self._exchanged_at = time.monotonic()
        await self.exchange()
        while self._limiter.has_waiting:
            await asyncio.sleep(_WHILE_WAITING_SECS)
            await self.exchange()

    async def _exchange(self) -> None:
        now, routers, changed = await self._database.read(quotas.news, self._router_id, self._read_at - _OVERLAP_SECS)
        routers.add(self._router_id)
        needs_all = routers != self._routers or time.monotonic() - self._all_at > _EXCHANGE_ALL_SECS
        self._limiter.routers = len(routers)
        if claims := self._limiter.claims(None if needs_all else changed):
            self._limiter.take_grants(claims, await self._database.write(quotas.exchange, self._router_id, claims))
        self._routers, self._read_at = routers, now
        self._all_at = time.monotonic() if needs_all else self._all_at
