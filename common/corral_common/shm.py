"""Where tensors lie in shared memory."""

from pathlib import Path

FOLDER = Path("/dev/shm")


def shm_namespace_id() -> str | None:
    """Two processes share their shared memory if this is equal."""
    try:
        return f"{Path('/proc/sys/kernel/random/boot_id').read_text().strip()}:{FOLDER.stat().st_dev}"
    except OSError:
        return None
