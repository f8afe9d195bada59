"""The receiver's side of the gRPC service."""

import asyncio
import json
import traceback
from collections.abc import AsyncIterator

import grpc
import numpy as np

from corral_protos.transfer_pb2 import Claim, Offer, Receipt, ReceiverMessage, SourceMessage, Waiting
from corral_protos.transfer_pb2_grpc import TransferStub
from corral_worker.transfer.base import Limits, Parcel, TransferError
from corral_worker.transfer.carrier import Carrier, address_of
from corral_worker.transfer.channels import Channels

# How long a failed fetch waits for the source to say why.
EXPLANATION_SECS = 2.0


class GrpcReceiver:
    def __init__(self, carrier: Carrier, limits: Limits) -> None:
        self._carrier = carrier
        self._silence_secs = limits.silence_secs
        self._channels = Channels()

    async def claim(self, host: str, port: int, room: int) -> Parcel:
        host = host.strip("[]")
        address = address_of(host, port)
        try:
            async with self._channels.use(address) as channel:
                try:
                    return await self._take(channel, host, port, room)
                except TransferError as error:  # the source answered, so the channel is kept
                    reason = str(error)
        except grpc.aio.AioRpcError as error:
            reason = f"the source cannot be reached ({error.details() or error.code().name})"
        except TimeoutError:
            reason = f"the source gave no sign of life for {self._silence_secs:g} s"
        except (OSError, MemoryError) as error:
            reason = str(error)
        raise TransferError(f"cannot get room {room} from {address}: {reason}")

    async def close(self) -> None:
        await self._channels.close()

    async def _take(self, channel: grpc.aio.Channel, host: str, port: int, room: int) -> Parcel:
        call = Call(channel, Claim(room=room, backend=self._carrier.name), self._silence_secs)
        try:
            offer = await call.next_offer()
            if offer is None:
                raise TransferError("the source offered nothing")
            fetching = asyncio.create_task(self._fetch(host, port, offer, call))
            ending = asyncio.create_task(call.next_offer())
            try:
                await asyncio.wait([fetching, ending], return_when=asyncio.FIRST_COMPLETED)
                if not ending.done() and fetching.exception():
                    await asyncio.wait([ending], timeout=EXPLANATION_SECS)
                    await (ending if ending.done() else fetching)
                await ending
                return Parcel(json.loads(offer.header_json), await fetching)
            finally:
                _abandon(fetching)
                _abandon(ending)
        finally:
            call.close()

    async def _fetch(self, host: str, port: int, offer: Offer, call: "Call") -> list[memoryview]:
        # Unlike a bytearray, this is not zeroed first, and it gets huge pages.
        buffers = [np.empty(size, np.uint8).data for size in offer.sizes]
        await self._carrier.fetch(host, port, offer, buffers)
        call.send(ReceiverMessage(receipt=Receipt()))
        return buffers


class Call:
    def __init__(self, channel: grpc.aio.Channel, claim: Claim, silence_secs: float) -> None:
        self._silence_secs = silence_secs
        self._outbox: asyncio.Queue[ReceiverMessage | None] = asyncio.Queue()
        self.send(ReceiverMessage(claim=claim))
        self._call = TransferStub(channel).Take(self._outgoing())

    def send(self, message: ReceiverMessage) -> None:
        self._outbox.put_nowait(message)

    async def next_offer(self) -> Offer | None:
        """None for a good outcome; a bad one is raised. Meanwhile, it answers signs of life."""
        while True:
            async with asyncio.timeout(self._silence_secs):
                message = await self._call.read()
            if not isinstance(message, SourceMessage):
                raise TransferError("the source ended the call")
            if message.outcome.HasField("error"):
                raise TransferError(message.outcome.error)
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
    task.add_done_callback(_forget)


def _forget(task: asyncio.Task[object]) -> None:
    """Or asyncio logs its error, whose frames keep the buffers until the next collection."""
    try:
        task.result()
    except (Exception, asyncio.CancelledError) as error:
        traceback.clear_frames(error.__traceback__)
