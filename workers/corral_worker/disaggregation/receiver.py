"""The client of the Transfer service: claims a room on another worker, and fetches its payload."""

import asyncio
import json
import traceback
from collections.abc import AsyncIterator, Sequence

import grpc
import numpy as np

from corral_protos.transfer_pb2 import Claim, Offer, Receipt, ReceiverMessage, SourceMessage, Waiting
from corral_protos.transfer_pb2_grpc import TransferStub
from corral_worker.disaggregation.backends import create_backend
from corral_worker.disaggregation.base import DEFAULT_LIMITS, Payload, TransferError, TransferLimits
from corral_worker.disaggregation.channels import ChannelPool
from corral_worker.sockets import join_host_port

# How long a failed fetch waits for the sender's error message, which is more useful than its own.
SENDER_ERROR_SECS = 2.0


class Receiver:
    def __init__(self, backend: str, host: str, limits: TransferLimits = DEFAULT_LIMITS) -> None:
        self._backend = create_backend(backend, host, limits)
        self._peer_timeout_secs = limits.peer_timeout_secs
        self._channels = ChannelPool()

    async def claim(self, host: str, port: int, room: int) -> Payload:
        """Raises `TransferError`, which names the sender. Cancelling it frees the room."""
        host = host.strip("[]")
        address = join_host_port(host, port)
        failed_peers: Sequence[str] = ()
        try:
            async with self._channels.use(address) as channel:
                try:
                    return await self._take(channel, host, port, room)
                except TransferError as error:  # the sender answered, so the channel is kept
                    reason, failed_peers = str(error), error.failed_peers
        except grpc.aio.AioRpcError as error:
            reason = f"the source cannot be reached ({error.details() or error.code().name})"
        except TimeoutError:
            reason = f"the source gave no sign of life for {self._peer_timeout_secs:g} s"
        except (OSError, MemoryError) as error:
            reason = str(error)
        raise TransferError(f"cannot get room {room} from {address}: {reason}", failed_peers)

    async def close(self) -> None:
        await self._channels.close()

    async def _take(self, channel: grpc.aio.Channel, host: str, port: int, room: int) -> Payload:
        call = _TakeCall(channel, Claim(room=room, backend=self._backend.name), self._peer_timeout_secs)
        try:
            offer = await call.next_offer()
            if offer is None:
                raise TransferError("the source offered nothing")
            fetching = asyncio.create_task(self._fetch(host, port, offer, call))
            ending = asyncio.create_task(call.next_offer())
            try:
                await asyncio.wait([fetching, ending], return_when=asyncio.FIRST_COMPLETED)
                if not ending.done() and fetching.exception():
                    await asyncio.wait([ending], timeout=SENDER_ERROR_SECS)
                    await (ending if ending.done() else fetching)
                await ending
                return Payload(json.loads(offer.header_json), await fetching)
            finally:
                _abandon(fetching)
                _abandon(ending)
        finally:
            call.close()

    async def _fetch(self, host: str, port: int, offer: Offer, call: "_TakeCall") -> list[memoryview]:
        # Unlike a bytearray, this is not zeroed first, and it gets huge pages.
        buffers = [np.empty(size, np.uint8).data for size in offer.sizes]
        await self._backend.fetch(host, port, offer, buffers)
        call.send(ReceiverMessage(receipt=Receipt()))
        return buffers


class _TakeCall:
    def __init__(self, channel: grpc.aio.Channel, claim: Claim, peer_timeout_secs: float) -> None:
        self._peer_timeout_secs = peer_timeout_secs
        self._outbox: asyncio.Queue[ReceiverMessage | None] = asyncio.Queue()
        self.send(ReceiverMessage(claim=claim))
        self._call = TransferStub(channel).Take(self._outgoing())

    def send(self, message: ReceiverMessage) -> None:
        self._outbox.put_nowait(message)

    async def next_offer(self) -> Offer | None:
        """Answer heartbeats until an offer or the outcome arrives. Returns None for success, and raises a failure."""
        while True:
            async with asyncio.timeout(self._peer_timeout_secs):
                message = await self._call.read()
            if not isinstance(message, SourceMessage):
                raise TransferError("the source ended the call")
            if message.outcome.HasField("error"):
                raise TransferError(message.outcome.error, tuple(message.outcome.failed_peers))
            if message.HasField("outcome"):
                return None
            if message.HasField("offer"):
                return message.offer
            self.send(ReceiverMessage(waiting=Waiting()))

    def close(self) -> None:
        self._call.cancel()
        self._outbox.put_nowait(None)

    async def _outgoing(self) -> AsyncIterator[ReceiverMessage]:
        while (message := await self._outbox.get()) is not None:
            yield message


def _abandon(task: asyncio.Task[object]) -> None:
    task.cancel()
    task.add_done_callback(_discard_error)


def _discard_error(task: asyncio.Task[object]) -> None:
    """Otherwise asyncio logs the error, and its frames keep the buffers alive until the next garbage collection."""
    try:
        task.result()
    except (Exception, asyncio.CancelledError) as error:
        traceback.clear_frames(error.__traceback__)
