"""The server of the Transfer service: holds payloads in rooms until receivers take them."""

import asyncio
import contextlib
import socket
import traceback
from typing import Any

import grpc

from corral_protos.transfer_pb2 import Offer, Outcome, ReceiverMessage, SourceMessage, Waiting
from corral_protos.transfer_pb2_grpc import add_TransferServicer_to_server
from corral_worker.disaggregation import bootstrap
from corral_worker.disaggregation.backends import TransferBackend, create_backend
from corral_worker.disaggregation.backends.tcp import CHUNK_BYTES, TcpBackend
from corral_worker.disaggregation.base import DEFAULT_SETTINGS, TransferError, TransferSettings
from corral_worker.disaggregation.connections import IDLE_SECS
from corral_worker.disaggregation.grpc_links import GrpcLink
from corral_worker.disaggregation.links import KEPT_OPENING, KeptConnection, Link
from corral_worker.disaggregation.rooms import Room, RoomTable
from corral_worker.errors import StartupError
from corral_worker.sockets import join_host_port, listen, why_not_listening

Context = grpc.aio.ServicerContext[ReceiverMessage, SourceMessage]

# On closing, how long the last outcomes get to reach their receivers.
FLUSH_SECS = 1.0
RECEIVER_LEFT = "the receiver left"
_WAITING = SourceMessage(waiting=Waiting())


class Sender:
    def __init__(self, listener: socket.socket, backend: TransferBackend, settings: TransferSettings) -> None:
        self.port: int = listener.getsockname()[1]
        self.rooms = RoomTable(settings)
        self._listener = listener
        self._backend = backend
        self._settings = settings
        self._calls: set[asyncio.Future[None]] = set()  # on kept connections; each is done when its call has ended
        self._server = grpc.aio.server(options=[("grpc.so_reuseport", 0)])
        add_TransferServicer_to_server(self, self._server)
        grpc_port = self._server.add_insecure_port("127.0.0.1:0")
        self._serving = asyncio.create_task(
            bootstrap.serve(listener, grpc_port, self._serve_connection, settings.peer_timeout_secs)
        )

    @classmethod
    async def start(cls, backend: str, host: str, port: int, settings: TransferSettings = DEFAULT_SETTINGS) -> "Sender":
        """Listen on the bootstrap port; 0 picks a free one. Raises `StartupError`."""
        transfer_backend = create_backend(backend, host, settings)
        try:
            listener = listen(host, port)
        except (OSError, UnicodeError) as error:
            reason = why_not_listening(error)
            raise StartupError(f"cannot listen on the bootstrap port {join_host_port(host, port)}: {reason}") from error
        sender = cls(listener, transfer_backend, settings)
        await sender._server.start()
        return sender

    async def close(self) -> None:
        self.rooms.end_all("the source is shutting down")
        if self._calls:
            await asyncio.wait(self._calls, timeout=FLUSH_SECS)
        await self._server.stop(FLUSH_SECS)
        self._serving.cancel()
        await asyncio.wait([self._serving])
        self._listener.close()

    async def Take(self, _: Any, context: Context) -> None:
        link = GrpcLink(context.read, context.write, ReceiverMessage, self._settings.peer_timeout_secs)
        with contextlib.suppress(OSError):  # the receiver has left
            await self._serve_call(link, await link.read())
            while True:  # until the receiver ends the call, so that none of its writes meets the end
                await link.read()

    async def _serve_connection(self, opening: bytes, connection: socket.socket) -> None:
        """Ends with an `OSError` when the receiver closes a kept connection, or leaves it unused."""
        if opening != KEPT_OPENING:
            await self._backend.serve_connection(opening, connection)
            return
        link = KeptConnection(connection, ReceiverMessage, self._settings.peer_timeout_secs)
        await link.write(_WAITING)
        while True:
            link.timeout_secs = 2 * IDLE_SECS
            # Anything else is a late answer to a heartbeat of the call before.
            if (message := await link.read()).HasField("claim"):
                link.timeout_secs = self._settings.peer_timeout_secs
                self._calls.add(call := asyncio.get_running_loop().create_future())
                try:
                    await self._serve_call(link, message)
                finally:
                    self._calls.remove(call)
                    call.set_result(None)

    async def _serve_call(self, link: Link[ReceiverMessage], first: ReceiverMessage) -> None:
        try:
            room = self._claim(first)
        except TransferError as error:
            await link.write(SourceMessage(outcome=Outcome(error=str(error), failed_peers=error.failed_peers)))
            return
        reading = asyncio.create_task(self._read_receipt(room, link))
        try:
            await self._heartbeat_until(room.ready, link)
            if isinstance(link, KeptConnection) and isinstance(self._backend, TcpBackend):
                if await _send_pieces(room, link):
                    await reading  # no outcome may follow, even if the room fails now: the next call would read it
                    return
            elif not room.ended.is_set():
                await self._offer(room, link)
            await link.write(SourceMessage(outcome=Outcome(error=room.error, failed_peers=room.failed_peers)))
        except OSError as error:
            room.end(self._describe(error))
            traceback.clear_frames(error.__traceback__)  # they hold the buffers
            raise
        finally:
            room.end(RECEIVER_LEFT)
            if reading.cancel():
                await asyncio.wait([reading])

    def _claim(self, message: ReceiverMessage) -> Room:
        if not message.HasField("claim"):
            raise TransferError("the first message must be a claim")
        room, ours, theirs = self.rooms.claim(message.claim.room), self._backend.name, message.claim.backend
        if ours != theirs:
            room.end(f"the source has --transfer-backend {ours}, but the receiver has {theirs}")
        return room

    async def _offer(self, room: Room, link: Link[ReceiverMessage]) -> None:
        sizes = [len(buffer) for buffer in room.buffers]
        try:
            async with self._backend.offer(room.buffers) as offer:
                offer.header_json = room.header_json
                offer.sizes.extend(sizes)
                await link.write(SourceMessage(offer=offer))
                await self._heartbeat_until(room.ended, link)
        except TransferError as error:
            room.end(str(error))

    async def _heartbeat_until(self, event: asyncio.Event, link: Link[ReceiverMessage]) -> None:
        while not event.is_set():
            try:
                async with asyncio.timeout(self._settings.heartbeat_secs):
                    await event.wait()
            except TimeoutError:
                await link.write(_WAITING)

    async def _read_receipt(self, room: Room, link: Link[ReceiverMessage]) -> None:
        try:
            while not ((await link.read()).HasField("receipt") and room.ready.is_set()):
                pass
            room.end(None)
        except OSError as error:
            room.end(self._describe(error))

    def _describe(self, error: OSError) -> str:
        if isinstance(error, TimeoutError):
            return f"the receiver gave no sign of life for {self._settings.peer_timeout_secs:g} s"
        return RECEIVER_LEFT


async def _send_pieces(room: Room, connection: KeptConnection[ReceiverMessage]) -> bool:
    """Whether all was sent, or the room ended first."""
    if room.ended.is_set():
        return False
    unsent = [SourceMessage(offer=Offer(header_json=room.header_json, sizes=map(len, room.buffers), inline=True))]
    for buffer in room.buffers:
        for start in range(0, len(buffer), CHUNK_BYTES):
            if not unsent:
                await asyncio.sleep(0)  # other tasks get to run between pieces
            if room.ended.is_set():
                return False
            piece = buffer[start : start + CHUNK_BYTES]
            await connection.write(*unsent, SourceMessage(piece_bytes=len(piece)), then=piece)
            unsent = []
    if unsent:
        await connection.write(*unsent)
    return True
