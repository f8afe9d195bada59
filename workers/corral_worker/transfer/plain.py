"""The default back end: the gRPC service hands out a ticket, and the bytes go over a plain connection.

In gRPC messages they would be copied several more times, for three to seven times the CPU time.
"""

import asyncio
import secrets
import socket
import traceback
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager

from corral_protos.transfer_pb2 import Offer
from corral_worker.transfer.base import Limits, TransferError
from corral_worker.transfer.port import TICKET_BYTES, connect

# The event loop gets a turn after each piece.
PIECE_BYTES = 4 * 2**20


class PlainCarrier:
    name = "grpc"

    def __init__(self, limits: Limits) -> None:
        self._silence_secs = limits.silence_secs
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

    async def redeem(self, ticket: bytes, connection: socket.socket) -> None:
        """Send what the ticket is good for. The calling task is cancelled if the offer ends first."""
        buffers = self._offered.pop(ticket, None)
        if buffers is None:
            return
        # Not in a local: a cancelled task keeps this frame, and the cycle would keep the buffers.
        self._sending[ticket] = asyncio.current_task()
        loop = asyncio.get_running_loop()
        try:
            for buffer in buffers:
                for start in range(0, len(buffer), PIECE_BYTES):
                    await loop.sock_sendall(connection, buffer[start : start + PIECE_BYTES])
                    await asyncio.sleep(0)
        except OSError as error:  # the receiver left, as its call will show
            traceback.clear_frames(error.__traceback__)  # asyncio's make such a cycle too

    async def fetch(self, host: str, port: int, offer: Offer, buffers: Sequence[memoryview]) -> None:
        loop = asyncio.get_running_loop()
        async with asyncio.timeout(self._silence_secs) as silence:
            with await connect(host, port) as connection:
                await loop.sock_sendall(connection, offer.ticket)
                for rest in buffers:
                    while rest:
                        count = await loop.sock_recv_into(connection, rest[:PIECE_BYTES])
                        if not count:
                            raise TransferError("the connection closed in mid-transfer")
                        rest = rest[count:]
                        silence.reschedule(loop.time() + self._silence_secs)
                        await asyncio.sleep(0)
