"""The two ends of a hand-over. When the other worker is at fault, the call fails as ABORTED and names it."""

import contextlib
from collections.abc import Awaitable, Callable, Iterator
from dataclasses import dataclass
from typing import TypeVar

import grpc
from smg_grpc_proto.generated import tokenspeed_scheduler_pb2 as pb

from corral_worker.errors import InvalidRequest
from corral_worker.server.calls import Call, CallFailed, failure_of
from corral_worker.transfer.base import Parcel, Receiver, Room, Source, TransferError

T = TypeVar("T")


@contextlib.contextmanager
def open_room(source: Source, number: int, call: Call) -> Iterator[Room]:
    """If the call or the block fails, the room is freed, and its receiver is told why."""
    try:
        room = source.open(number)
    except TransferError as error:
        raise InvalidRequest(f"bootstrap_room {number} cannot be used: {error}") from None
    try:
        with call.on_failure(lambda failure: room.fail(str(failure))):
            yield room
    except BaseException as error:
        room.fail(str(failure_of(error)))
        raise


async def hand_over(call: Call, room: Room, make: Callable[[], Awaitable[Parcel]], peer: str) -> None:
    """Return once the `peer` role's worker has the parcel. If it leaves sooner, the making stops."""
    size = 0

    async def fill() -> None:
        nonlocal size
        parcel = await make()
        size = parcel.nbytes
        room.fill(parcel)

    try:
        await call.wait(room.delivered(), fill())
    except TransferError as error:
        raise CallFailed(grpc.StatusCode.ABORTED, f"the {peer} worker did not take its data: {error}") from None
    call.record.bytes_sent += size


@dataclass(frozen=True)
class RemoteRoom:
    role: str
    host: str
    port: int
    number: int

    @classmethod
    def parse(cls, role: str, field: str, info: pb.KvBootstrapInfo | pb.EncodeItemBootstrapInfo) -> "RemoteRoom":
        if not info.bootstrap_host or not 0 < info.bootstrap_port < 65536:
            raise InvalidRequest(f"{field} needs the {role} worker's bootstrap_host and bootstrap_port")
        return cls(role, info.bootstrap_host, info.bootstrap_port, info.bootstrap_room)

    async def claim(self, receiver: Receiver, call: Call, unpack: Callable[[Parcel], T]) -> T:
        peer = f"the {self.role} worker at {self.host}:{self.port}"
        try:
            parcel = await receiver.claim(self.host, self.port, self.number)
        except TransferError as error:
            raise CallFailed(grpc.StatusCode.ABORTED, f"{peer} did not deliver: {error}") from None
        call.record.bytes_received += parcel.nbytes
        try:
            return unpack(parcel)
        except ValueError as error:
            raise CallFailed(grpc.StatusCode.ABORTED, f"{peer} sent data that does not fit: {error}") from None
