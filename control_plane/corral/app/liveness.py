"""Detecting that another process has stopped, so that its leases can be released before they expire.

Only positive evidence counts. A missing lock file or a silent router proves nothing.
"""

import logging
import os
from collections.abc import AsyncIterator, Set
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass

from msgspec.structs import replace

from corral import host
from corral.app.data_dir import DataDir
from corral.app.process_locks import ProcessLocks
from corral.domain.processes import LockFile, ProcessRecord, Verdict
from corral.fleet import processes
from corral.store import processes as records
from corral.store import routers
from corral.store.calls import StoreUnavailable
from corral.store.database import Database, Transaction

log = logging.getLogger(__name__)


class LivenessLock:
    """Holds this process's lock file and database record, and retires other processes that have stopped."""

    def __init__(
        self, database: Database, data_dir: DataDir, process_id: str, *, owns_database: bool, detached: Set[str]
    ) -> None:
        self._database = database
        self._id = process_id
        self._owns_database = owns_database
        self._detached = detached
        self._has_checked = False
        self._locks = ProcessLocks(data_dir.processes, process_id)
        with data_dir.reporting_errors():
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
                await self._retire_self()
        finally:
            self._locks.release()

    async def check(self) -> None:
        with suppress(OSError):  # without a lock file, others only have less evidence
            self._own = replace(self._own, lock=self._locks.hold())
        locks = self._locks.of_others()
        recorded, silent_secs = await self._database.read(_listed)
        # A restore from backup can lose the record. After an outage, this write also detects that the database is back.
        if recorded.get(self._id) != self._own or not self._database.is_available:
            await self._database.write(processes.register, self._id, self._own)
        listed = (recorded.keys() | silent_secs.keys()) - {self._id}
        verdicts = {}
        for other in listed:
            evidence = Evidence(recorded.get(other), locks.get(other), silent_secs.get(other), other in self._detached)
            verdicts[other] = judge(evidence, self._own, owns_database=self._owns_database)
        dead = [other for other in listed if verdicts[other] in ("stopped", "detached")]
        # A restart of everything is no loss of one router, and leaves the history as it was.
        is_restart, self._has_checked = not self._has_checked and len(dead) == len(listed), True
        for other in dead:
            await self._database.write(_retire, other, verdicts[other], is_lost=not is_restart)
            self._locks.delete(other)
        # Valid only for the first check: a router that is listed later has the database open.
        self._detached = frozenset()
        for other in locks.keys() - listed:
            if not locks[other].is_held:
                self._locks.delete(other)

    async def _retire_self(self) -> None:
        try:
            await self._database.write(processes.retire, self._id)
            self._locks.delete(self._id)
        except StoreUnavailable as error:
            log.warning("The next process on this data folder will release this one's leases. %s", error)


def _retire(tx: Transaction, process_id: str, verdict: Verdict, *, is_lost: bool) -> None:
    if is_lost:
        processes.record_lost(tx, process_id)
    (processes.retire_detached if verdict == "detached" else processes.retire)(tx, process_id)


def _listed(tx: Transaction) -> tuple[dict[str, ProcessRecord], dict[str, float]]:
    return records.every(tx), routers.silent_secs(tx)


@dataclass(frozen=True)
class Evidence:
    record: ProcessRecord | None
    #: Its lock file, if there is one in this process's data folder.
    lock: LockFile | None
    #: The time since its router's last report, if it has a router.
    silent_secs: float | None = None
    #: It was listed in a SQLite file that no process had open.
    is_detached: bool = False


def judge(other: Evidence, own: ProcessRecord, *, owns_database: bool) -> Verdict:
    record, lock = other.record, other.lock
    if lock and lock.is_held:
        return "running"
    if record and _shares_kernel(record, own):
        is_running = _is_running(record, own)
        if is_running:
            return "running"
        # Only a process of the same data folder or database is retired, as if the others were on other machines.
        if is_running is False and (lock or owns_database or other.is_detached or record.data_dir == own.data_dir):
            return "stopped"
        if lock and lock.identity == record.lock:
            return "stopped"
    if other.is_detached:
        return "detached"
    if lock and other.silent_secs is not None and other.silent_secs > routers.LEASE_SECS:
        if record is None and lock.is_unrecorded_original:
            return "detached"
        # A chmod or chown of the volume changes the ctime. While the process lives, no other file gets its inode.
        is_same_inode = record and replace(lock.identity, ctime_ns=record.lock.ctime_ns) == record.lock
        if record and is_same_inode and _shares_kernel(record, own):
            return "detached"
        if record and _was_rebooted(record, own, lock) and other.silent_secs > host.uptime_secs():
            return "detached"
    return "unknown"


def _shares_kernel(record: ProcessRecord, own: ProcessRecord) -> bool:
    if own.kernel.boot_id:
        return record.kernel.boot_id == own.kernel.boot_id
    return record.kernel == own.kernel


def _is_running(record: ProcessRecord, own: ProcessRecord) -> bool | None:
    if record.start_time and own.kernel.boot_id and own.kernel.namespaces == record.kernel.namespaces != "":
        return host.is_running(record.pid, record.start_time)
    return None


def _was_rebooted(record: ProcessRecord, own: ProcessRecord, lock: LockFile) -> bool:
    # Device numbers can change across a reboot.
    is_same_file = (lock.identity.inode, lock.identity.ctime_ns) == (record.lock.inode, record.lock.ctime_ns)
    return is_same_file and record.kernel.machine == own.kernel.machine and record.kernel.boot_id != own.kernel.boot_id
