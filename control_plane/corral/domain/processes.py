"""What identifies a process and its lock file, and what counts as evidence that it has stopped."""

from typing import Literal, NamedTuple

from msgspec import Struct


class FileIdentity(Struct, frozen=True):
    """No copy has all three: an inode number can be used again, but no program can set a ctime."""

    device: int
    inode: int
    ctime_ns: int


class Kernel(Struct, frozen=True):
    """As one process sees it. What the system does not tell is empty."""

    machine: str
    boot_id: str
    #: Pids and start times mean the same only to processes with the same pid and time namespaces.
    namespaces: str


class ProcessRecord(Struct, frozen=True):
    kernel: Kernel
    pid: int
    start_time: str | None
    data_dir: str
    lock: FileIdentity


class LockFile(NamedTuple):
    identity: FileIdentity
    is_held: bool
    #: An empty one from before processes were recorded, whose times show that it is not a copy.
    is_unrecorded_original: bool


#: `detached` is for evidence that an exact clone of a disk would also give. Drains then wait for a lease's time, in
#: which a router that is alive after all joins again.
Verdict = Literal["running", "stopped", "detached", "unknown"]
