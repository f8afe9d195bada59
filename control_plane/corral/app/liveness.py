"""Deciding whether another process has stopped. Only positive evidence counts: a missing file or silence is none."""

from dataclasses import dataclass

from msgspec.structs import replace

from corral.app import host
from corral.domain.processes import LockFile, ProcessRecord, Verdict
from corral.store.routers import LEASE_SECS


@dataclass(frozen=True)
class Evidence:
    record: ProcessRecord | None
    #: Its file in this process's data folder.
    lock: LockFile | None
    #: Since its router's last report, if it has a router.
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
        # A process answers only for its own folder and database, as it does when the others are on other machines.
        if is_running is False and (lock or owns_database or other.is_detached or record.data_dir == own.data_dir):
            return "stopped"
        if lock and lock.identity == record.lock:
            return "stopped"
    if other.is_detached:
        return "detached"
    if lock and other.silent_secs is not None and other.silent_secs > LEASE_SECS:
        if record is None and lock.is_unrecorded_original:
            return "detached"
        # A chmod or chown of the volume changes the ctime. While the process lives, no other file gets its inode.
        if (
            record
            and _shares_kernel(record, own)
            and replace(lock.identity, ctime_ns=record.lock.ctime_ns) == record.lock
        ):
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
    # A boot may number the devices differently.
    is_same_file = (lock.identity.inode, lock.identity.ctime_ns) == (record.lock.inode, record.lock.ctime_ns)
    return is_same_file and record.kernel.machine == own.kernel.machine and record.kernel.boot_id != own.kernel.boot_id
