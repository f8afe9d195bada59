"""How one worker hands data to another. Everything here is to be called on the event loop's thread.

The router gives both workers a room's number. The source opens the room and later fills it; the receiver claims it,
before or after. A number is good for one parcel.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol


class TransferError(Exception):
    """The parcel will not arrive. The message says why."""


@dataclass(frozen=True)
class Parcel:
    """`header` is small and JSON-able. Each buffer is contiguous, such as `tensor.view(torch.uint8).numpy().data`.

    Buffers are sent without a copy, so they must not change until the room has ended. Received ones are flat,
    writable, and own their memory.
    """

    header: Mapping[str, Any]
    buffers: Sequence[memoryview]

    @property
    def nbytes(self) -> int:
        return sum(buffer.nbytes for buffer in self.buffers)


@dataclass(frozen=True)
class Limits:
    # How long a filled room waits for its claim, and a claim for its room to open.
    timeout_secs: float = 60.0
    # How long the other side may give no sign of life.
    silence_secs: float = 10.0
    # How often a source gives one, which the receiver answers.
    pulse_secs: float = 1.0
    # Claims for rooms that are not open yet.
    max_early_claims: int = 4096


class Room(Protocol):
    """An open room. It ends when it is delivered, fails or expires, or when its receiver leaves."""

    def fill(self, parcel: Parcel) -> None:
        """Does nothing if the room has ended."""

    def fail(self, reason: str) -> None:
        """End the room, and tell the receiver why. Does nothing if it has ended."""

    async def delivered(self) -> None:
        """Return once the receiver has it all; raise `TransferError` once the room ends in any other way.

        It may be awaited before `fill`, by several tasks, or never. Cancelling it leaves the room as it is.
        """


class Source(Protocol):
    @property
    def port(self) -> int:
        """The bootstrap port that it listens on."""

    @property
    def rooms(self) -> int:
        """Rooms that are open, filled or not."""

    @property
    def bytes_held(self) -> int: ...

    def open(self, room: int) -> Room:
        """Call it as soon as a request is accepted. Raises `TransferError` if the room is, or lately was, open.

        An open room waits without limit to be filled or failed. If its receiver has come and gone already, the room
        that is returned has ended.
        """

    async def close(self) -> None:
        """Fail all rooms and stop listening."""


class Receiver(Protocol):
    async def claim(self, host: str, port: int, room: int) -> Parcel:
        """Raises `TransferError`, naming the source. Cancelling it frees the room."""

    async def close(self) -> None: ...
