"""The bootstrap port. It serves both gRPC and plain TCP, so that operators need to open only one port.

grpcio can neither share a port nor adopt a connection, so its server listens on loopback, and gRPC connections are
proxied to it. They carry only a few small messages.
"""

import asyncio
import contextlib
import logging
import socket
from collections.abc import Awaitable, Callable

from corral_worker.sockets import configure_connection, connect

log = logging.getLogger(__name__)

# What every HTTP/2 connection starts with. A plain one starts with as many bytes: `KEPT_OPENING`, or a ticket.
HTTP2_PREFACE = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n"
TICKET_BYTES = len(HTTP2_PREFACE)

ServePlain = Callable[[bytes, socket.socket], Awaitable[None]]


async def serve(listener: socket.socket, grpc_port: int, serve_plain: ServePlain, peer_timeout_secs: float) -> None:
    """Runs until cancelled, which closes all connections."""
    loop = asyncio.get_running_loop()

    async def handle(connection: socket.socket) -> None:
        with connection, contextlib.suppress(OSError):  # closing the connection tells the peer
            configure_connection(connection)
            async with asyncio.timeout(peer_timeout_secs):
                opening = await _read_opening(connection)
            if opening == HTTP2_PREFACE:
                await _proxy(connection, grpc_port)
            else:
                await serve_plain(opening, connection)

    async with asyncio.TaskGroup() as connections:
        while True:
            try:
                connection, _ = await loop.sock_accept(listener)
            except OSError as error:  # such as too many open files
                log.warning("the bootstrap port cannot accept a connection: %s", error)
                await asyncio.sleep(0.5)
            else:
                connections.create_task(handle(connection))


async def _read_opening(connection: socket.socket) -> bytes:
    opening = b""
    while missing := TICKET_BYTES - len(opening):
        if not (more := await asyncio.get_running_loop().sock_recv(connection, missing)):
            break
        opening += more
    return opening


async def _proxy(outer: socket.socket, grpc_port: int) -> None:
    with await connect("127.0.0.1", grpc_port) as inner:
        await asyncio.get_running_loop().sock_sendall(inner, HTTP2_PREFACE)
        async with asyncio.TaskGroup() as both_ways:
            both_ways.create_task(_pump(outer, inner))
            both_ways.create_task(_pump(inner, outer))


async def _pump(origin: socket.socket, target: socket.socket) -> None:
    loop = asyncio.get_running_loop()
    with contextlib.suppress(OSError):
        while data := await loop.sock_recv(origin, 65_536):
            await loop.sock_sendall(target, data)
    with contextlib.suppress(OSError):
        target.shutdown(socket.SHUT_RDWR)  # this also ends the opposite direction
