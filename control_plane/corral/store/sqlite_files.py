"""Noticing that SQLite's files were deleted or replaced under running processes.

Those would go on with the old files and later ones with the new, and neither would know of the other's routers.
"""

import fcntl
import os
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from corral.domain.errors import StartupError

_LOCK_TIMEOUT_SECS = 20


class SqliteFiles:
    """Every process on the database shares a lock on a file beside it, which names the inodes that they have open."""

    def __init__(self, path: Path) -> None:
        self._path = path.resolve()
        self._lock_path = self._path.with_name(f".{self._path.name}.users")
        self._lock = open(self._lock_path, "a+")  # noqa: PTH123, SIM115
        self._opened: str | None = None

    def open(self, open_database: Callable[[], None]) -> None:
        """Call the function, which must keep the files open, unless running processes use earlier ones."""
        is_first = self._take_lock()
        self._lock.seek(0)
        if self._has_deleted_users() if is_first else self._lock.read() not in ("", self._inodes()):
            raise StartupError(
                f"{self._path} was deleted or replaced while Corral was running on it. "
                "Stop every process that still uses the old file, then start again"
            )
        if is_first:
            self._lock.truncate(0)
        open_database()
        self._opened = self._inodes()
        if is_first:
            print(self._opened, end="", file=self._lock, flush=True)
            fcntl.flock(self._lock, fcntl.LOCK_SH)

    def were_replaced(self) -> bool:
        return self._opened is not None and self._opened != self._inodes()

    def close(self) -> None:
        self._opened = None
        self._lock.close()

    def _take_lock(self) -> bool:
        """True if no other process has it."""
        deadline = time.monotonic() + _LOCK_TIMEOUT_SECS
        while time.monotonic() < deadline:
            for mode in (fcntl.LOCK_EX, fcntl.LOCK_SH):
                with suppress(BlockingIOError):
                    fcntl.flock(self._lock, mode | fcntl.LOCK_NB)
                    return mode == fcntl.LOCK_EX
            time.sleep(0.01)
        raise StartupError(f"Cannot open the database {self._path}: another process is stuck opening it")

    def _inodes(self) -> str:
        try:
            return " ".join(str(Path(f"{self._path}{suffix}").stat().st_ino) for suffix in ("", "-wal", "-shm"))
        except OSError:
            return "missing"

    def _has_deleted_users(self) -> bool:
        """For when the lock went with the database, as with a whole folder. Linux shows the files that are open."""
        deleted = {f"{self._lock_path} (deleted)", f"{self._path} (deleted)"}
        with suppress(OSError):
            return any(deleted <= _open_files(entry) for entry in Path("/proc").iterdir() if entry.name.isdigit())
        return False


def _open_files(process: Path) -> set[str]:
    found = set()
    with suppress(OSError), os.scandir(process / "fd") as descriptors:
        for descriptor in descriptors:
            with suppress(OSError):
                found.add(os.readlink(descriptor))  # noqa: PTH115
    return found
