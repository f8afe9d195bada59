"""The default transfer backend: the bytes go over plain TCP.

In gRPC messages they would be copied several more times, for three to seven times the CPU time. So a peer that meets
over gRPC, and not on a kept connection, gets a one-time ticket for them.
"""

import asyncio
import secrets
import socket
import traceback
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager

from corral_protos.transfer_pb2 import Offer
from corral_worker.disaggregation.base import TransferError, TransferSettings
from corral_worker.disaggregation.bootstrap import TICKET_BYTES
from corral_worker.sockets import connect

# Other tasks get to run between chunks.
CHUNK_BYTES = 4 * 2**20


class TcpBackend:
    name = "grpc"

    def __init__(self, host: str, settings: TransferSettings) -> None:
        self._peer_timeout_secs = settings.peer_timeout_secs
        self._offered: dict[bytes, Sequence[memoryview]] = {}
        self._sending: dict[bytes, asyncio.Task[None] | None] = {}

    @asynccontextmanager
    async def offer(self, buffers: Sequence[memoryview]) -> AsyncIterator[Offer]:
        ticket = secrets.token_bytes(TICKET_BYTES)
        self._offered[ticket] = buffers
        try:
            yield Offer(ticket=ticket)
        finally:
            self._offered.pop(ticket, None)
            if sending := self._sending.pop(ticket, None):
                sending.cancel()

    async def serve_connection(self, ticket: bytes, connection: socket.socket) -> None:
        """Send the ticket's buffers. The calling task is cancelled if the offer ends first."""
        buffers = self._offered.pop(ticket, None)
        if buffers is None:
            return
        # Not a local variable: a cancelled task references this frame, and that cycle would keep the buffers alive.
        self._sending[ticket] = asyncio.current_task()
        loop = asyncio.get_running_loop()
        try:
            for buffer in buffers:
                for start in range(0, len(buffer), CHUNK_BYTES):
                    await loop.sock_sendall(connection, buffer[start : start + CHUNK_BYTES])
                    await asyncio.sleep(0)
        except OSError as error:  # the receiver disconnected, which its gRPC call reports
            traceback.clear_frames(error.__traceback__)  # asyncio's frames form the same kind of cycle

    async def fetch(self, host: str, port: int, offer: Offer, buffers: Sequence[memoryview]) -> None:
        loop = asyncio.get_running_loop()
        async with asyncio.timeout(self._peer_timeout_secs) as timeout:
            with await connect(host, port) as connection:
                await loop.sock_sendall(connection, offer.ticket)
                for rest in buffers:
                    while rest:
                        count = await loop.sock_recv_into(connection, rest[:CHUNK_BYTES])
                        if not count:
                            raise TransferError("the connection closed in mid-transfer")
                        rest = rest[count:]
                        timeout.reschedule(loop.time() + self._peer_timeout_secs)
                        await asyncio.sleep(0)
