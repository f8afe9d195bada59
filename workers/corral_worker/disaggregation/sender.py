"""The server of the Transfer service: holds payloads in rooms until receivers take them."""

import asyncio
import contextlib
import os
import socket
from typing import Any

import grpc

from corral_protos.transfer_pb2 import Outcome, ReceiverMessage, SourceMessage, Waiting
from corral_protos.transfer_pb2_grpc import add_TransferServicer_to_server
from corral_worker.disaggregation import bootstrap
from corral_worker.disaggregation.backends import TransferBackend, create_backend
from corral_worker.disaggregation.base import DEFAULT_LIMITS, TransferError, TransferLimits
from corral_worker.disaggregation.rooms import Room, RoomTable
from corral_worker.errors import StartupError
from corral_worker.sockets import join_host_port, listen

Context = grpc.aio.ServicerContext[ReceiverMessage, SourceMessage]

# On closing, how long the last outcomes get to reach their receivers.
FLUSH_SECS = 1.0
RECEIVER_LEFT = "the receiver left"


class Sender:
    def __init__(self, listener: socket.socket, backend: TransferBackend, limits: TransferLimits) -> None:
        self.port: int = listener.getsockname()[1]
        self.rooms = RoomTable(limits)
        self._listener = listener
        self._backend = backend
        self._limits = limits
        self._server = grpc.aio.server(options=[("grpc.so_reuseport", 0)])
        add_TransferServicer_to_server(self, self._server)
        grpc_port = self._server.add_insecure_port("127.0.0.1:0")
        self._serving = asyncio.create_task(
            bootstrap.serve(listener, grpc_port, backend.serve_connection, limits.peer_timeout_secs)
        )

    @classmethod
    async def start(cls, backend: str, host: str, port: int, limits: TransferLimits = DEFAULT_LIMITS) -> "Sender":
        """Listen on the bootstrap port; 0 picks a free one. Raises `StartupError`."""
        transfer_backend = create_backend(backend, host, limits)
        try:
            listener = listen(host, port)
        except (OSError, UnicodeError) as error:
            reason = os.strerror(error.errno) if type(error) is OSError and error.errno else error
            raise StartupError(f"cannot listen on the bootstrap port {join_host_port(host, port)}: {reason}") from error
        sender = cls(listener, transfer_backend, limits)
        await sender._server.start()
        return sender

    async def close(self) -> None:
        self.rooms.end_all("the source is shutting down")
        await self._server.stop(FLUSH_SECS)
        self._serving.cancel()
        await asyncio.wait([self._serving])
        self._listener.close()

    async def Take(self, _: Any, context: Context) -> None:
        with contextlib.suppress(TransferError, grpc.aio.BaseError):  # the receiver has left
            try:
                room = await self._read_claim(context)
            except TransferError as error:
                await context.write(SourceMessage(outcome=Outcome(error=str(error), failed_peers=error.failed_peers)))
                await self._read(context)
            else:
                await self._serve(room, context)

    async def _read_claim(self, context: Context) -> Room:
        message = await self._read(context)
        if not message.HasField("claim"):
            raise TransferError("the first message must be a claim")
        room, ours, theirs = self.rooms.claim(message.claim.room), self._backend.name, message.claim.backend
        if ours != theirs:
            room.end(f"the source has --transfer-backend {ours}, but the receiver has {theirs}")
        return room

    async def _serve(self, room: Room, context: Context) -> None:
        reading = asyncio.create_task(self._read_receipt(room, context))
        try:
            try:
                await self._offer(room, context)
            except TransferError as error:
                room.end(str(error))
            await context.write(SourceMessage(outcome=Outcome(error=room.error, failed_peers=room.failed_peers)))
            await reading
        finally:
            room.end(RECEIVER_LEFT)
            reading.cancel()

    async def _offer(self, room: Room, context: Context) -> None:
        await self._heartbeat_until(room.ready, context)
        if room.ended.is_set():
            return
        sizes = [len(buffer) for buffer in room.buffers]
        async with self._backend.offer(room.buffers) as offer:
            offer.header_json = room.header_json
            offer.sizes.extend(sizes)
            await context.write(SourceMessage(offer=offer))
            await self._heartbeat_until(room.ended, context)

    async def _heartbeat_until(self, event: asyncio.Event, context: Context) -> None:
        while not event.is_set():
            try:
                async with asyncio.timeout(self._limits.heartbeat_secs):
                    await event.wait()
            except TimeoutError:
                await context.write(SourceMessage(waiting=Waiting()))

    async def _read_receipt(self, room: Room, context: Context) -> None:
        """Keeps reading until the receiver ends the call or times out."""
        try:
            while True:
                if (await self._read(context)).HasField("receipt") and room.ready.is_set():
                    room.end(None)
        except TransferError as error:
            room.end(str(error))

    async def _read(self, context: Context) -> ReceiverMessage:
        secs = self._limits.peer_timeout_secs
        try:
            async with asyncio.timeout(secs):
                message = await context.read()
        except TimeoutError:
            raise TransferError(f"the receiver gave no sign of life for {secs:g} s") from None
        except grpc.aio.BaseError:
            raise TransferError(RECEIVER_LEFT) from None
        if not isinstance(message, ReceiverMessage):
            raise TransferError(RECEIVER_LEFT)
        return message
