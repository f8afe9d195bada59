"""The shared memory through which a router passes tensors to a worker on the same host."""

import os
import tempfile
from pathlib import Path

FOLDER = Path("/dev/shm")


def shm_namespace_id() -> str | None:
    """Two processes see the same /dev/shm if their ids are equal."""
    try:
        return f"{Path('/proc/sys/kernel/random/boot_id').read_text().strip()}:{FOLDER.stat().st_dev}"
    except OSError:
        return None


def scratch_folder() -> Path:
    """For small files that processes on one host share: in memory, where the system allows it."""
    return FOLDER if os.access(FOLDER, os.W_OK) else Path(tempfile.gettempdir())
