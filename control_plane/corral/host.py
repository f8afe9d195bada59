"""This machine's identity and the state of its processes, mostly from Linux's /proc."""

import os
import socket
import time
from contextlib import suppress
from pathlib import Path

from corral.domain.processes import Kernel

# Fields of /proc/PID/stat, counted from the one after the command's name.
_STATE, _THREADS, _START_TIME = 0, 17, 19


def kernel() -> Kernel:
    machine = [socket.gethostname(), _read("/etc/machine-id"), _read("/sys/class/dmi/id/product_uuid")]
    # A /proc that was mounted for another namespace numbers processes differently.
    is_own_proc = _read_link("/proc/self") == str(os.getpid())
    namespaces = _read_link("/proc/self/ns/pid") + _read_link("/proc/self/ns/time") if is_own_proc else ""
    return Kernel(" ".join(machine), _read("/proc/sys/kernel/random/boot_id"), namespaces)


def uptime_secs() -> float:
    return time.clock_gettime(getattr(time, "CLOCK_BOOTTIME", time.CLOCK_MONOTONIC))


def start_time(pid: int) -> str | None:
    return fields[_START_TIME] if (fields := _stat(pid)) else None


def is_running(pid: int, started: str) -> bool | None:
    """None if the pid is in use but /proc hides its process."""
    if fields := _stat(pid):
        has_exited = fields[_STATE] in "ZX" and fields[_THREADS] in ("0", "1")
        return fields[_START_TIME] == started and not has_exited
    try:
        os.kill(pid, 0)
    except ProcessLookupError:
        return False
    except PermissionError:
        pass
    return None


def _stat(pid: int) -> list[str]:
    return _read(f"/proc/{pid}/stat").rpartition(")")[2].split()


def _read(path: str) -> str:
    with suppress(OSError):
        return Path(path).read_text(errors="replace").strip()
    return ""


def _read_link(path: str) -> str:
    with suppress(OSError):
        return str(Path(path).readlink())
    return ""
