"""Storing what a router has counted for each key, and its records of requests. Each batch is stored exactly once."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass

from corral.domain.key_usage import UsageCounts, UsageOf
from corral.domain.request_records import RequestRecord
from corral.store import key_usage, request_records
from corral.store.calls import StoreUnavailable
from corral.store.database import Database, Transaction
from corral.telemetry.meter import Meter
from corral.telemetry.request_log import RequestLog

_PRUNE_EVERY_RECORDS = 1000


@dataclass(frozen=True)
class _Batch:
    number: int
    usage: Mapping[UsageOf, UsageCounts]
    records: list[RequestRecord]


class UsageWriter:
    def __init__(self, database: Database, router_id: str, meter: Meter, log: RequestLog) -> None:
        self._database, self._router_id, self._meter, self._log = database, router_id, meter, log
        self._number = self._unpruned = 0
        #: It stays as it is until its commit is known. Meanwhile the meter goes on adding up.
        self._unconfirmed: _Batch | None = None

    async def write(self) -> None:
        await self._confirm()
        usage, records = self._meter.take_by_key(), self._log.take()
        if usage or records:
            self._number += 1
            self._unconfirmed = _Batch(self._number, usage, records)
            await self._confirm()
        self._unpruned += len(records)
        if self._unpruned >= _PRUNE_EVERY_RECORDS:
            self._unpruned = 0
            await self._database.write(request_records.prune, 0)

    async def write_last(self) -> None:
        with suppress(StoreUnavailable):
            await self.write()

    async def _confirm(self) -> None:
        if batch := self._unconfirmed:
            await self._database.write(self._store, batch)
            self._unconfirmed = None

    def _store(self, tx: Transaction, batch: _Batch) -> None:
        if key_usage.claim_batch(tx, self._router_id, batch.number):
            key_usage.add(tx, batch.usage)
            request_records.add(tx, batch.records)
