"""The types that senders, receivers and transfer backends share."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any


class TransferError(Exception):
    """The payload will not arrive. `failed_peers` are the workers that the sender itself did not get its input from."""

    def __init__(self, message: str, failed_peers: Sequence[str] = ()) -> None:
        super().__init__(message)
        self.failed_peers = failed_peers


@dataclass(frozen=True)
class Payload:
    """A small JSON header, and contiguous buffers.

    Buffers are sent without a copy, so they must not change until the room has ended. Received ones are flat,
    writable, and own their memory.
    """

    header: Mapping[str, Any]
    buffers: Sequence[memoryview]

    @property
    def nbytes(self) -> int:
        return sum(buffer.nbytes for buffer in self.buffers)


@dataclass(frozen=True)
class TransferSettings:
    timeout_secs: float = 60.0  # for a filled room to be claimed, and for a claimed room to be opened
    heartbeat_secs: float = 1.0  # between the sender's heartbeats, each of which the receiver answers
    peer_timeout_secs: float = 10.0  # of silence, before the peer counts as dead
    max_early_claims: int = 4096  # for rooms that are not open yet
    mooncake_protocol: str = "tcp"


DEFAULT_SETTINGS = TransferSettings()
