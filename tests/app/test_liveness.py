import os
import shutil
import signal
import subprocess

import psutil
import pytest
from msgspec.structs import replace

from corral import host
from corral.app import process_locks
from corral.app.liveness import Evidence, judge
from corral.app.process_locks import ProcessLocks
from corral.domain.processes import ProcessRecord
from tests.support.waiting import wait_for

LONG_AGO = 1e10


class Other:
    """A process with a lock in the folder, and a record as if from another container."""

    def __init__(self, folder):
        self.folder, self.locks = folder, ProcessLocks(folder, "other")
        pid = os.getpid()
        self.own = ProcessRecord(host.kernel(), pid, host.start_time(pid), str(folder), self.locks.hold())
        self.record = self.with_kernel(namespaces="another container's")

    def with_kernel(self, **changes):
        return replace(self.own, kernel=replace(self.own.kernel, **changes))

    def verdict(self, folder=None, **evidence):
        lock = ProcessLocks(folder or self.folder, "own").of_others().get("other")
        return judge(Evidence(self.record, lock, **evidence), self.own, owns_database=True)


@pytest.fixture
def other(tmp_path, cleanup):
    made = Other(tmp_path / "processes")
    cleanup.callback(made.locks.release)
    return made


def test_only_the_very_lock_shows_a_death_in_another_container(other, tmp_path):
    assert other.verdict(silent_secs=LONG_AGO) == "running"
    assert other.verdict(shutil.copytree(other.folder, tmp_path / "copy"), silent_secs=LONG_AGO) == "unknown"
    assert other.verdict(tmp_path / "empty", silent_secs=LONG_AGO) == "unknown"
    other.locks.release()
    assert other.verdict() == "stopped"
    other.record = replace(other.record, lock=replace(other.record.lock, ctime_ns=1))  # as after a chmod
    assert [other.verdict(silent_secs=secs) for secs in (1, LONG_AGO)] == ["unknown", "detached"]


def test_a_lock_that_was_moved_away_stays_held(other, tmp_path):
    moved = other.folder.rename(tmp_path / "moved")
    assert other.locks.hold() != other.record.lock
    assert other.verdict(moved) == other.verdict() == "running"


def test_another_kernels_lock_counts_only_after_a_reboot(other):
    other.locks.release()
    other.record = other.with_kernel(boot_id="earlier")
    assert other.verdict(silent_secs=LONG_AGO) == "detached"
    assert other.verdict(silent_secs=host.uptime_secs() - 1) == "unknown"
    other.record = other.with_kernel(boot_id="another", machine="a clone")
    assert other.verdict(silent_secs=LONG_AGO) == "unknown"


def test_a_pid_shows_life_and_death_without_a_lock(other, cleanup):
    shutil.rmtree(other.folder)
    child = cleanup.enter_context(subprocess.Popen(["sleep", "600"]))
    cleanup.callback(child.kill)
    other.record = alive = replace(other.own, pid=child.pid, start_time=host.start_time(child.pid))
    child.send_signal(signal.SIGSTOP)
    assert other.verdict(silent_secs=LONG_AGO, is_detached=True) == "running"
    other.record = replace(alive, start_time="1")  # the pid was used again
    assert other.verdict() == "stopped"
    other.record = alive
    child.kill()
    wait_for(lambda: psutil.Process(child.pid).status() == psutil.STATUS_ZOMBIE)
    assert other.verdict() == "stopped"
    child.wait()
    assert other.verdict() == "stopped"


def test_an_empty_lock_of_an_earlier_version_counts_once_its_router_is_silent(other, monkeypatch):
    monkeypatch.setattr(process_locks, "_RENAME_SECS", 100)
    other.locks.release()
    other.record, path = None, other.folder / "other.lock"
    assert other.verdict(silent_secs=LONG_AGO) == "unknown"
    path.write_text("")
    assert (other.verdict(silent_secs=1), other.verdict(silent_secs=11)) == ("unknown", "detached")
    os.utime(path, (0, 0))  # as in a copy that keeps times
    assert other.verdict(silent_secs=LONG_AGO) == "unknown"
