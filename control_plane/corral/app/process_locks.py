"""The lock file that each process holds. The kernel releases it however the process ends."""

import fcntl
import os
from contextlib import suppress
from pathlib import Path
from typing import TextIO

from corral.domain.processes import FileIdentity, LockFile

# An original's ctime is within this of its mtime, since it is renamed at once. A copy that keeps the mtime is not.
_RENAME_SECS = 0.5


class ProcessLocks:
    def __init__(self, folder: Path, own_id: str) -> None:
        self._folder, self._own_id = folder, own_id
        self._held: list[TextIO] = []

    def hold(self) -> FileIdentity:
        """Take this process's lock, and take it again if its file has been deleted or replaced."""
        path = self._path(self._own_id)
        with suppress(FileNotFoundError):
            if self._held and os.path.samestat(found := path.stat(), os.fstat(self._held[-1].fileno())):
                return _identity(found)
        self._folder.mkdir(exist_ok=True)
        draft = path.with_suffix(".new")
        file = draft.open("w")
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            print(os.getpid(), file=file, flush=True)
            draft.rename(path)
        except OSError:
            file.close()
            raise
        # A file that was moved rather than deleted stays locked, or this process would appear to have stopped.
        for deleted in [old for old in self._held if os.fstat(old.fileno()).st_nlink == 0]:
            self._held.remove(deleted)
            deleted.close()
        self._held.append(file)
        return _identity(os.fstat(file.fileno()))

    def release(self) -> None:
        while self._held:
            self._held.pop().close()

    def of_others(self) -> dict[str, LockFile]:
        """The other processes' lock files by process id, without unreadable ones."""
        found = {}
        for path in self._folder.glob("*.lock"):
            if path.stem != self._own_id:
                with suppress(OSError):
                    found[path.stem] = _inspect(path)
        return found

    def delete(self, process_id: str) -> None:
        with suppress(OSError):
            self._path(process_id).unlink()

    def _path(self, process_id: str) -> Path:
        return self._folder / f"{process_id}.lock"


def _inspect(path: Path) -> LockFile:
    with path.open() as file:
        try:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
            is_held = False
        except BlockingIOError:
            is_held = True
        stat = os.fstat(file.fileno())
    return LockFile(_identity(stat), is_held, stat.st_size == 0 and stat.st_ctime - stat.st_mtime < _RENAME_SECS)


def _identity(stat: os.stat_result) -> FileIdentity:
    return FileIdentity(stat.st_dev, stat.st_ino, stat.st_ctime_ns)
