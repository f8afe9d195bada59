"""Noticing that SQLite's files were deleted or replaced under running processes.

Those would go on with the old files and later ones with the new, and neither would know of the other's routers.
"""

import fcntl
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO

from corral.domain.errors import StartupError

_LOCK_TIMEOUT_SECS = 20
# The write-ahead log also comes and goes as processes start and stop, so a difference counts only if it lasts.
_SETTLE_SECS = 1.0
# A process that is stopping holds the database's file a little longer than the lock beside it.
_EXIT_SECS = 3.0
_RETRY_SECS = 0.02


class SqliteFiles:
    """Every process on the database shares a lock on a file beside it, which names the inodes that they have open."""

    def __init__(self, path: Path) -> None:
        self._path = path.resolve()
        self._lock_path = self._path.with_name(f".{self._path.name}.users")
        self._lock = self._lock_path.open("a+", errors="surrogateescape")
        self._opened: str | None = None
        self._database_file: BinaryIO | None = None

    def open(self, open_database: Callable[[], None]) -> None:
        """Call the function, which must keep the files open, unless running processes use earlier ones."""
        deadline = time.monotonic() + _SETTLE_SECS
        while (others := [*filter(None, self._take_lock())]) and any(
            text.partition(" ")[0] != self._inodes() for text in others
        ):
            if time.monotonic() > deadline:
                raise StartupError(
                    f"{self._path} was deleted or replaced while Corral was running on it. "
                    "Stop every process that still uses the old file, then start again"
                )
            fcntl.flock(self._lock, fcntl.LOCK_UN)
            time.sleep(_RETRY_SECS)
        self._claim_database_file(is_first_in_folder=not others)
        open_database()
        self._opened = self._inodes()
        self._lock.truncate(0)
        print(self._opened, self._path, file=self._lock, flush=True)
        fcntl.flock(self._lock, fcntl.LOCK_SH)

    def were_replaced(self) -> bool:
        return self._opened is not None and self._opened != self._inodes()

    def close(self) -> None:
        self._opened = None
        self._lock.close()

    def release_database_file(self) -> None:
        """After the last connection has closed, since closing any descriptor of a file drops SQLite's locks on it."""
        if self._database_file:
            self._database_file.close()

    def _claim_database_file(self, *, is_first_in_folder: bool) -> None:
        """A process that sees only the file, through a mount or a link, would keep a write-ahead log of its own."""
        if not self._path.exists():
            self._path.touch(mode=0o600)
        self._database_file = file = self._path.open("rb")
        deadline = time.monotonic() + _EXIT_SECS
        while True:
            with suppress(BlockingIOError):
                fcntl.flock(file, (fcntl.LOCK_EX if is_first_in_folder else fcntl.LOCK_SH) | fcntl.LOCK_NB)
                break
            if time.monotonic() > deadline:
                raise StartupError(
                    f"Another Corral process uses {self._path} from another folder. "
                    "Share the database's whole folder and not the file alone, or use PostgreSQL"
                )
            time.sleep(_RETRY_SECS)
        fcntl.flock(file, fcntl.LOCK_SH)

    def _take_lock(self) -> list[str]:
        """Exclusive if the lock is free, else shared. Returns what other running processes have written in theirs."""
        deadline = time.monotonic() + _LOCK_TIMEOUT_SECS
        while time.monotonic() < deadline:
            with suppress(BlockingIOError):
                fcntl.flock(self._lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                self._lock.truncate(0)
                return [text for text in self._lost_locks() if text.partition(" ")[2] == f"{self._path}\n"]
            with suppress(BlockingIOError):
                fcntl.flock(self._lock, fcntl.LOCK_SH | fcntl.LOCK_NB)
                self._lock.seek(0)
                return [self._lock.read()]
            time.sleep(_RETRY_SECS)
        raise StartupError(f"Cannot open the database {self._path}: another process is stuck opening it")

    def _inodes(self) -> str:
        with suppress(OSError):
            return ",".join(str(Path(f"{self._path}{suffix}").stat().st_ino) for suffix in ("", "-wal", "-shm"))
        return "missing"

    def _lost_locks(self) -> Iterator[str]:
        """The text of locks that were deleted or moved with their database. Linux shows the files that are open."""
        for process in Path("/proc").glob("[0-9]*"):
            with suppress(OSError):
                # In another container, the same path can be another folder.
                if self._path.parent.samefile(f"{process}/root{self._path.parent}"):
                    yield from _read_open_files(process, self._lock_path.name)


def _read_open_files(process: Path, name: str) -> Iterator[str]:
    for descriptor in (process / "fd").iterdir():
        with suppress(OSError):
            if descriptor.readlink().name.removesuffix(" (deleted)") == name:
                yield descriptor.read_text(errors="surrogateescape")
