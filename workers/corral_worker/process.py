"""Process-wide setup, which must precede the import of torch and gRPC, and process exit."""

import contextlib
import math
import os
import resource
import sys
import threading
from pathlib import Path
from typing import NoReturn


def available_cores() -> int:
    """The cores that this process may use, given its affinity and its container's CPU quota."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    try:
        quota, period = Path("/sys/fs/cgroup/cpu.max").read_text().split()
        return min(cores, math.ceil(int(quota) / int(period)))
    except (OSError, ValueError):  # no cgroup, or a quota of "max"
        return cores


def available_memory(root: Path = Path("/")) -> int:
    """The bytes of host memory that are free, or the limit of this process's container or service if that is less."""
    limits = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    with contextlib.suppress(OSError, IndexError):
        limits.append(int((root / "proc/meminfo").read_text().partition("MemAvailable:")[2].split()[0]) << 10)
    files = [root / "sys/fs/cgroup/memory.max", root / "sys/fs/cgroup/memory/memory.limit_in_bytes"]  # version 2, and 1
    with contextlib.suppress(OSError):
        own = Path((root / "proc/self/cgroup").read_text().rpartition("0::/")[2].strip())
        files += [root / "sys/fs/cgroup" / group / "memory.max" for group in (own, *own.parents)]
    for file in files:
        with contextlib.suppress(OSError, ValueError):  # no such cgroup, or a limit of "max"
            limits.append(int(file.read_text()))
    return min(limits)


def allow_many_connections() -> None:
    """Each transfer that waits has a connection, and the usual soft limit is 1,024 files."""
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.suppress(OSError, ValueError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))


def limit_threads(threads: int) -> None:
    """The math libraries read these variables once, on import."""
    os.environ["OMP_NUM_THREADS"] = os.environ["MKL_NUM_THREADS"] = str(threads)
    os.environ["OPENBLAS_NUM_THREADS"] = "1"  # NumPy's pool, which nothing here uses
    # An OpenMP thread that spins between ops takes a core from other workers on this machine.
    os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
    # oneDNN caches compiled code for every batch size, which by default grows to hundreds of MB.
    for cache in ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY"):
        os.environ.setdefault(cache, "64")


def quiet_libraries(log_format: str) -> None:
    os.environ.setdefault("GRPC_VERBOSITY", "NONE")  # its errors also reach us as exceptions
    if log_format == "json" or not sys.stderr.isatty():
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")


def watch_stdin() -> None:
    """Exit when stdin closes, which happens whenever the parent process ends, even by SIGKILL."""

    def watch() -> None:
        with contextlib.suppress(OSError):
            while os.read(0, 4096):
                pass
        exit_now(0)

    threading.Thread(target=watch, name="stdin", daemon=True).start()


def exit_now(status: int) -> NoReturn:
    """Skip Python's teardown: it waits for downloads, and aborts if a thread is inside torch."""
    os._exit(status)
