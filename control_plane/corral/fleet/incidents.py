"""Recording what a router finds, off the request's path: circuits, poison requests, and engines that have changed."""

import asyncio
import logging
from collections import deque
from collections.abc import Callable, Sequence
from functools import partial
from typing import NoReturn

from corral.domain.engine_reports import EngineInfo
from corral.domain.workers import Worker
from corral.fleet import commands
from corral.jobs.periodic import repeat
from corral.store import events, poison_requests
from corral.store.database import Database, Transaction
from corral_common.logs import fields

log = logging.getLogger(__name__)

_RETRY_SECS = 1.0
# While the database is down, the oldest are dropped. The log still has them.
_MAX_UNWRITTEN = 1000


class IncidentWriter:
    def __init__(self, database: Database, router_address: str, refresh_retry_secs: float) -> None:
        self._database = database
        self._router = f"The router at {router_address}"
        self._refresh_retry_secs = refresh_retry_secs
        self._unwritten: deque[Callable[[Transaction], None]] = deque(maxlen=_MAX_UNWRITTEN)
        #: By worker id, since every request to a changed engine reports it.
        self._changed: dict[str, tuple[Worker, EngineInfo]] = {}
        self._wake_up = asyncio.Event()

    def circuit_opened(self, worker: Worker, cause: str) -> None:
        log.warning("circuit opened", extra=fields(worker=worker.spec.url, reason=cause))
        message = f"{self._router} opened the circuit of {worker.spec.url}: {cause}"
        self._queue(partial(events.record, kind="worker.circuit_opened", message=message, worker_id=worker.id))

    def circuit_closed(self, worker: Worker) -> None:
        log.warning("circuit closed", extra=fields(worker=worker.spec.url))
        message = f"{self._router} closed the circuit of {worker.spec.url}"
        self._queue(partial(events.record, kind="worker.circuit_closed", message=message, worker_id=worker.id))

    def request_blocked(self, fingerprint: str, secs: float, request_id: str, dead: Sequence[Worker]) -> None:
        urls = " and ".join(worker.spec.url for worker in dead)
        log.warning("poison request blocked", extra=fields(request_id=request_id, workers=urls))
        message = f"The request {request_id} was in flight when {urls} died. Its body is refused for {secs:g} s"
        self._queue(partial(poison_requests.block, fingerprint=fingerprint, secs=secs))
        self._queue(partial(events.record, kind="request.blocked", message=message))

    def engine_described(self, worker: Worker, info: EngineInfo) -> None:
        if commands.needs_refresh(worker, info):
            self._changed[worker.id] = worker, info
            self._wake_up.set()

    async def run(self) -> NoReturn:
        await repeat(self._write, _RETRY_SECS, self._wake_up)

    def _queue(self, write: Callable[[Transaction], None]) -> None:
        self._unwritten.append(write)
        self._wake_up.set()

    async def _write(self) -> None:
        while self._changed:
            worker, info = self._changed.popitem()[1]
            await self._database.write(commands.refresh, worker, info, self._refresh_retry_secs)
        while self._unwritten:
            await self._database.write(first := self._unwritten[0])
            if self._unwritten[0] is first:  # or newer ones have pushed it out
                self._unwritten.popleft()
