"""A transfer as a gRPC call, for peers of releases that keep no connections."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any, Generic

import grpc
from google.protobuf.message import Message

from corral_protos.transfer_pb2 import SourceMessage
from corral_protos.transfer_pb2_grpc import TransferStub
from corral_worker.disaggregation.links import Incoming

_OPTIONS = (
    ("grpc.enable_http_proxy", 0),
    # Otherwise a new channel inherits an old one's subchannel, and with it the reconnect backoff.
    ("grpc.use_local_subchannel_pool", 1),
)


class GrpcLink(Generic[Incoming]):
    def __init__(self, read: Any, write: Any, incoming: type[Incoming], timeout_secs: float) -> None:
        self._read, self._write, self._incoming, self._timeout_secs = read, write, incoming, timeout_secs

    async def read(self) -> Incoming:
        try:
            async with asyncio.timeout(self._timeout_secs):
                message = await self._read()
        except grpc.aio.AioRpcError as error:
            raise ConnectionError(error.details() or error.code().name) from None
        except grpc.aio.BaseError:
            message = None
        if not isinstance(message, self._incoming):
            raise ConnectionError("the call has ended")
        return message

    async def write(self, message: Message) -> None:
        try:
            await self._write(message)
        except grpc.aio.BaseError:
            raise ConnectionError("the call has ended") from None


@asynccontextmanager
async def call_sender(address: str, timeout_secs: float) -> AsyncIterator[GrpcLink[SourceMessage]]:
    # Through a queue, since a write that meets the end of the call would replace its status.
    outbox: asyncio.Queue[Any] = asyncio.Queue()

    async def outgoing() -> AsyncIterator[Any]:
        while (message := await outbox.get()) is not None:
            yield message

    async with grpc.aio.insecure_channel(f"dns:///{address}", _OPTIONS) as channel:
        call = TransferStub(channel).Take(outgoing())
        try:
            yield GrpcLink(call.read, outbox.put, SourceMessage, timeout_secs)
        finally:
            call.cancel()
            outbox.put_nowait(None)
