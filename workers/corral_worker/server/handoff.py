"""Ties a transfer to its call. If the peer is at fault, the call fails as ABORTED. A failed sender is named."""

import contextlib
from collections.abc import Awaitable, Callable, Iterator
from dataclasses import dataclass
from typing import TypeVar

from grpc import StatusCode
from smg_grpc_proto.generated import tokenspeed_scheduler_pb2 as pb

from corral_worker.disaggregation.base import Payload, TransferError
from corral_worker.disaggregation.receiver import Receiver
from corral_worker.disaggregation.rooms import Room
from corral_worker.disaggregation.sender import Sender
from corral_worker.errors import InvalidRequest
from corral_worker.server.context import RequestContext, RequestError, as_request_error
from corral_worker.sockets import join_host_port

T = TypeVar("T")


@contextlib.contextmanager
def open_room(ctx: RequestContext, sender: Sender, number: int) -> Iterator[Room]:
    """If the call or the block fails, the room ends, and its receiver gets the error."""
    try:
        room = sender.rooms.open(number)
    except TransferError as error:
        raise InvalidRequest(f"bootstrap_room {number} cannot be used: {error}") from None

    def end(failure: RequestError) -> None:
        room.end(str(failure), failure.failed_peers)

    try:
        with ctx.on_failure(end):
            yield room
    except BaseException as error:
        end(as_request_error(error))
        raise


async def send(ctx: RequestContext, room: Room, compute: Callable[[], Awaitable[Payload]], peer_role: str) -> None:
    """Fill the room, and return once the peer has the payload. If the peer leaves first, `compute` is cancelled."""
    nbytes = 0

    async def fill() -> None:
        nonlocal nbytes
        payload = await compute()
        nbytes = payload.nbytes
        room.fill(payload)

    try:
        await ctx.gather(room.delivered(), fill())
    except TransferError as error:
        raise RequestError(StatusCode.ABORTED, f"the {peer_role} worker did not take its data: {error}") from None
    ctx.record.bytes_sent += nbytes


@dataclass(frozen=True)
class RemoteRoom:
    """A room on another worker, as a request's bootstrap info gives it."""

    role: str
    host: str
    port: int
    number: int

    @classmethod
    def parse(cls, role: str, field: str, info: pb.KvBootstrapInfo | pb.EncodeItemBootstrapInfo) -> "RemoteRoom":
        if not info.bootstrap_host or not 0 < info.bootstrap_port < 65536:
            raise InvalidRequest(f"{field} needs the {role} worker's bootstrap_host and bootstrap_port")
        return cls(role, info.bootstrap_host, info.bootstrap_port, info.bootstrap_room)

    async def receive(self, ctx: RequestContext, receiver: Receiver, unpack: Callable[[Payload], T]) -> T:
        peer = f"the {self.role} worker at {self.host}:{self.port}"
        address = join_host_port(self.host, self.port)
        try:
            payload = await receiver.claim(self.host, self.port, self.number)
        except TransferError as error:
            failed_peers = (address, *error.failed_peers)
            raise RequestError(StatusCode.ABORTED, f"{peer} did not deliver: {error}", failed_peers) from None
        ctx.record.bytes_received += payload.nbytes
        try:
            return unpack(payload)
        except ValueError as error:
            raise RequestError(StatusCode.ABORTED, f"{peer} sent data that does not fit: {error}", [address]) from None
