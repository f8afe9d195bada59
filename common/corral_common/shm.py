"""The shared memory through which a router passes tensors to a worker on the same host."""

from pathlib import Path

FOLDER = Path("/dev/shm")


def shm_namespace_id() -> str | None:
    """Two processes see the same /dev/shm if their ids are equal."""
    try:
        return f"{Path('/proc/sys/kernel/random/boot_id').read_text().strip()}:{FOLDER.stat().st_dev}"
    except OSError:
        return None
