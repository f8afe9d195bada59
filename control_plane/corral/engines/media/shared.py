"""Files in shared memory, and who removes them.

A worker unlinks the files that it reads, and their writer the rest. A writer holds a lock on one more file while its
files are in use. The kernel lets go of it when the writer dies, which tells any other router that they are orphans.
A process id could not: it means nothing in another container.
"""

import fcntl
import os
import secrets
import threading
from contextlib import suppress
from pathlib import Path

from corral_common.shm import FOLDER

_PREFIX = "corral-tensor-"


def remove_orphans() -> None:
    """Remove the files of writers that were killed."""
    for path in FOLDER.glob(f"{_PREFIX}*"):
        # Fails for a writer that lives, and for another user's files.
        with suppress(OSError):
            try:
                lock = os.open(path.with_suffix(".lock"), os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK)
            except FileNotFoundError:
                path.unlink()
                continue
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                path.unlink()
            finally:
                os.close(lock)


class SharedFiles:
    """`close` may come while another thread is in `write`, and still leaves nothing."""

    def __init__(self) -> None:
        self.owner = _PREFIX + secrets.token_hex(12)
        self._paths: list[Path] = []
        self._lock_file: int | None = None
        self._is_closed = False
        self._mutex = threading.Lock()

    def write(self, data: memoryview) -> str | None:
        """The file's name, or None if it could not be made: the folder is full or missing, or this is closed."""
        try:
            with self._mutex:
                if self._is_closed:
                    return None
                self._hold_lock()
                path = FOLDER / f"{self.owner}.{len(self._paths)}"
                descriptor = self._create(path)
        except OSError:
            return None
        try:
            # Not mapped: in a full folder that would be a SIGBUS.
            with os.fdopen(descriptor, "wb") as file:
                file.write(data)
        except OSError:
            path.unlink(missing_ok=True)
            return None
        return path.name

    def close(self) -> None:
        with self._mutex:
            self._is_closed = True
            while self._paths:
                self._paths.pop().unlink(missing_ok=True)
            if self._lock_file is not None:
                os.close(self._lock_file)
                self._lock_file = None

    def _hold_lock(self) -> None:
        while self._lock_file is None:
            descriptor = self._create(FOLDER / f"{self.owner}.lock")
            try:
                fcntl.flock(descriptor, fcntl.LOCK_EX)
                # Until it was locked, another router could take it for an orphan.
                if os.fstat(descriptor).st_nlink:
                    self._lock_file = descriptor
            finally:
                if self._lock_file is None:
                    os.close(descriptor)

    def _create(self, path: Path) -> int:
        descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600)
        self._paths.append(path)
        return descriptor
