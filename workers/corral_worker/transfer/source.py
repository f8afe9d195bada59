"""The source's side of the gRPC service."""

import asyncio
import contextlib
import socket
from typing import Any

import grpc

from corral_protos.transfer_pb2 import Outcome, ReceiverMessage, SourceMessage, Waiting
from corral_protos.transfer_pb2_grpc import add_TransferServicer_to_server
from corral_worker.transfer import port
from corral_worker.transfer.base import Limits, TransferError
from corral_worker.transfer.carrier import Carrier
from corral_worker.transfer.rooms import Room, RoomTable

Context = grpc.aio.ServicerContext[ReceiverMessage, SourceMessage]

# For receivers to hear the last outcomes.
FLUSH_SECS = 1.0


class GrpcSource:
    def __init__(self, listener: socket.socket, carrier: Carrier, redeem: port.Redeem | None, limits: Limits) -> None:
        self.port: int = listener.getsockname()[1]
        self._listener = listener
        self._table = RoomTable(limits)
        self._server = grpc.aio.server(options=[("grpc.so_reuseport", 0)])
        add_TransferServicer_to_server(Service(self._table, carrier), self._server)
        grpc_port = self._server.add_insecure_port("127.0.0.1:0")
        self._serving = asyncio.create_task(port.serve(listener, grpc_port, redeem, limits.silence_secs))

    async def start(self) -> None:
        await self._server.start()

    @property
    def rooms(self) -> int:
        return len(self._table)

    @property
    def bytes_held(self) -> int:
        return self._table.bytes_held

    def open(self, room: int) -> Room:
        return self._table.open(room)

    async def close(self) -> None:
        self._table.fail_all("the source is shutting down")
        await self._server.stop(FLUSH_SECS)
        self._serving.cancel()
        await asyncio.wait([self._serving])
        self._listener.close()


class Service:
    def __init__(self, table: RoomTable, carrier: Carrier) -> None:
        self._table = table
        self._carrier = carrier
        self._silence_secs = table.limits.silence_secs

    async def Take(self, _: Any, context: Context) -> None:
        with contextlib.suppress(TransferError, grpc.aio.BaseError):  # the receiver has left
            try:
                room = await self._claim(context)
            except TransferError as error:
                await context.write(SourceMessage(outcome=Outcome(error=str(error))))
                await self._read(context)
            else:
                await self._serve(room, context)

    async def _serve(self, room: Room, context: Context) -> None:
        listening = asyncio.create_task(self._listen(room, context))
        try:
            try:
                await self._hand_over(room, context)
            except TransferError as error:
                room.fail(str(error))
            await context.write(SourceMessage(outcome=Outcome(error=room.error)))
            await listening
        finally:
            room.fail("the receiver left")
            listening.cancel()

    async def _claim(self, context: Context) -> Room:
        message = await self._read(context)
        if not message.HasField("claim"):
            raise TransferError("the first message must be a claim")
        room = self._table.claim(message.claim.room)
        if message.claim.backend != self._carrier.name:
            room.fail(
                f"the source has --transfer-backend {self._carrier.name}, but the receiver has {message.claim.backend}"
            )
        return room

    async def _hand_over(self, room: Room, context: Context) -> None:
        await self._pulse_until(room.ready, context)
        if room.ended.is_set():
            return
        sizes = [len(buffer) for buffer in room.buffers]
        async with self._carrier.offer(room.buffers) as offer:
            offer.header_json = room.header_json
            offer.sizes.extend(sizes)
            await context.write(SourceMessage(offer=offer))
            await self._pulse_until(room.ended, context)

    async def _pulse_until(self, event: asyncio.Event, context: Context) -> None:
        while not event.is_set():
            try:
                async with asyncio.timeout(self._table.limits.pulse_secs):
                    await event.wait()
            except TimeoutError:
                await context.write(SourceMessage(waiting=Waiting()))

    async def _listen(self, room: Room, context: Context) -> None:
        """Until the receiver ends the call, or goes silent."""
        try:
            while True:
                if (await self._read(context)).HasField("receipt") and room.ready.is_set():
                    room.end(None)
        except TransferError as error:
            room.fail(str(error))

    async def _read(self, context: Context) -> ReceiverMessage:
        try:
            async with asyncio.timeout(self._silence_secs):
                message = await context.read()
        except TimeoutError:
            raise TransferError(f"the receiver gave no sign of life for {self._silence_secs:g} s") from None
        except grpc.aio.BaseError:
            raise TransferError("the receiver left") from None
        if not isinstance(message, ReceiverMessage):
            raise TransferError("the receiver left")
        return message
