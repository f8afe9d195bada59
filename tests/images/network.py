"""A network with nothing but loopback, where servers can bind all interfaces and reach nothing else."""

import ctypes
import os
from contextlib import contextmanager
from pathlib import Path

from tests.images.building import run

CLONE_NEWNET = 0x40000000


@contextmanager
def private_network():
    """Move this thread, and so the processes that it starts, into a new network namespace."""
    libc = ctypes.CDLL(None, use_errno=True)  # `os` has these calls only from Python 3.12
    with Path("/proc/thread-self/ns/net").open() as outside:
        _check(libc.unshare(CLONE_NEWNET))
        try:
            run("ip", "link", "set", "lo", "up")
            yield
        finally:
            _check(libc.setns(outside.fileno(), CLONE_NEWNET))


def _check(result):
    if result != 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
