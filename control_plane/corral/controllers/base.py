"""Leader election for a controller, and the fence on its writes."""

import asyncio
import logging
from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import suppress
from typing import Concatenate, NoReturn

from corral.jobs.periodic import repeat, stop
from corral.store import leases
from corral.store.calls import StoreUnavailable
from corral.store.database import Database, P, T, Transaction

log = logging.getLogger(__name__)

_LEASE_SECS = 10.0
_RENEW_SECS = 3.0


class LeaseLost(Exception):
    pass


class Controller(ABC):
    lease: str

    def __init__(self, database: Database, holder: str) -> None:
        self._database = database
        self._holder = holder

    @abstractmethod
    async def lead(self) -> NoReturn:
        """Starts afresh each time this process gets the lease, and is cancelled when it loses it."""

    async def run(self) -> NoReturn:
        await repeat(self._lead_if_elected, _RENEW_SECS)

    async def write(self, work: Callable[Concatenate[Transaction, P], T], *args: P.args, **kwargs: P.kwargs) -> T:
        """Commit the work and renew the lease, unless another process has held the lease since this one took it."""

        def fenced(tx: Transaction) -> T:
            if not leases.renew(tx, self.lease, self._holder, _LEASE_SECS):
                raise LeaseLost
            return work(tx, *args, **kwargs)

        return await self._database.write(fenced)

    async def _lead_if_elected(self) -> None:
        if not await self._database.write(leases.acquire, self.lease, self._holder, _LEASE_SECS):
            return
        leading = asyncio.create_task(self.lead())
        try:
            while not (await asyncio.wait([leading], timeout=_RENEW_SECS))[0]:
                with suppress(StoreUnavailable):
                    await self.write(lambda tx: None)
            leading.result()
        except LeaseLost:
            log.warning("This process no longer has the %s lease", self.lease)
        finally:
            await stop([leading])
