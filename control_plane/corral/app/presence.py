"""Recording this process in the database, and giving up the leases of those that are known to have stopped."""

import logging
import os
from collections.abc import AsyncIterator, Set
from contextlib import asynccontextmanager, suppress

from msgspec.structs import replace

from corral.app import host
from corral.app.data_dir import DataDir
from corral.app.liveness import Evidence, judge
from corral.app.process_locks import ProcessLocks
from corral.domain.processes import ProcessRecord
from corral.fleet import processes
from corral.store import processes as records
from corral.store import routers
from corral.store.calls import StoreUnavailable
from corral.store.database import Database, Transaction

log = logging.getLogger(__name__)


class Presence:
    def __init__(
        self, database: Database, data_dir: DataDir, process_id: str, *, owns_database: bool, detached: Set[str]
    ) -> None:
        self._database = database
        self._id = process_id
        self._owns_database = owns_database
        self._detached = detached
        self._locks = ProcessLocks(data_dir.processes, process_id)
        with data_dir.explained():
            lock = self._locks.hold()
        pid = os.getpid()
        self._own = ProcessRecord(host.kernel(), pid, host.start_time(pid), str(data_dir.path.resolve()), lock)

    @asynccontextmanager
    async def held(self) -> AsyncIterator[None]:
        try:
            await self.check()
            try:
                yield
            finally:
                await self._leave()
        finally:
            self._locks.release()

    async def check(self) -> None:
        with suppress(OSError):  # without a lock file, others only have less evidence
            self._own = replace(self._own, lock=self._locks.hold())
        locks = self._locks.of_others()
        recorded, silent_secs = await self._database.read(_listed)
        # A restore can lose the record. After an outage, this write also finds out that writes work again.
        if recorded.get(self._id) != self._own or not self._database.is_available:
            await self._database.write(processes.register, self._id, self._own)
        listed = (recorded.keys() | silent_secs.keys()) - {self._id}
        for other in listed:
            evidence = Evidence(recorded.get(other), locks.get(other), silent_secs.get(other), other in self._detached)
            verdict = judge(evidence, self._own, owns_database=self._owns_database)
            if verdict in ("stopped", "detached"):
                await self._database.write(
                    processes.retire if verdict == "stopped" else processes.retire_detached, other
                )
                self._locks.delete(other)
        # That evidence is good only once: a router that joins again has the database open.
        self._detached = frozenset()
        for other in locks.keys() - listed:
            if not locks[other].is_held:
                self._locks.delete(other)

    async def _leave(self) -> None:
        try:
            await self._database.write(processes.retire, self._id)
            self._locks.delete(self._id)
        except StoreUnavailable as error:
            log.warning("The next process on this data folder will give up this one's leases. %s", error)


def _listed(tx: Transaction) -> tuple[dict[str, ProcessRecord], dict[str, float]]:
    return records.every(tx), routers.silent_secs(tx)
