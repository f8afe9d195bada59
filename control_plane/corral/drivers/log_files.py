"""The log files of local replicas."""

import os
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path

from corral.drivers.base import LOG_TAIL_BYTES

MAX_LOG_BYTES = 10 << 20
#: Of replicas that have ended.
KEPT_LOGS = 50


def read_tail(path: Path) -> str | None:
    """It reaches back into the earlier file, if the log has just been rotated."""
    if (tail := _last_bytes(path, LOG_TAIL_BYTES)) is None:
        return None
    earlier = _last_bytes(_rotated(path), LOG_TAIL_BYTES - len(tail)) or b""
    return (earlier + tail).decode(errors="replace")


def rotate(path: Path) -> None:
    """By copying and truncating, since the replica keeps the file open, and must not depend on Corral to write."""
    with suppress(OSError):
        if (size := path.stat().st_size) > MAX_LOG_BYTES:
            with path.open("r+b") as log, _rotated(path).open("wb") as copy:
                log.seek(size - MAX_LOG_BYTES)
                try:
                    copy.write(log.read(2 * MAX_LOG_BYTES))
                finally:
                    log.truncate(0)


def prune(folder: Path, in_use: Collection[str]) -> None:
    with suppress(OSError):
        ended = sorted((path for path in folder.glob("*.log") if path.stem not in in_use), key=os.path.getmtime)
        for path in ended[:-KEPT_LOGS]:
            path.unlink()
            _rotated(path).unlink(missing_ok=True)


def _rotated(path: Path) -> Path:
    return path.with_suffix(".log.1")


def _last_bytes(path: Path, count: int) -> bytes | None:
    with suppress(OSError), path.open("rb") as file:
        file.seek(max(os.fstat(file.fileno()).st_size - count, 0))
        return file.read(count)
    return None
