"""The bootstrap port. It takes both gRPC and plain connections, so that operators have one port to open.

grpcio can neither share a port nor adopt a connection, so its server listens on loopback, and its few small messages
are relayed.
"""

import asyncio
import contextlib
import logging
import os
import socket
from collections.abc import Awaitable, Callable

from corral_worker.errors import StartupError
from corral_worker.transfer.carrier import address_of

log = logging.getLogger(__name__)

# What every HTTP/2 connection starts with. A plain connection starts with a ticket of the same length.
HTTP2_PREFACE = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n"
TICKET_BYTES = len(HTTP2_PREFACE)

Redeem = Callable[[bytes, socket.socket], Awaitable[None]]


def listen(host: str, port: int) -> socket.socket:
    try:
        if host in ("0.0.0.0", "::") and socket.has_dualstack_ipv6():  # as gRPC does for the worker's main port
            listener = socket.create_server(("::", port), family=socket.AF_INET6, dualstack_ipv6=True, backlog=1024)
        else:
            family, *_, address = min(socket.getaddrinfo(host, port, type=socket.SOCK_STREAM))  # IPv4 first
            listener = socket.create_server(address, family=family, backlog=1024)
    except (OSError, UnicodeError) as error:
        reason = os.strerror(error.errno) if type(error) is OSError and error.errno else error
        raise StartupError(f"cannot listen on the bootstrap port {address_of(host, port)}: {reason}") from error
    listener.setblocking(False)
    return listener


async def connect(host: str, port: int) -> socket.socket:
    loop = asyncio.get_running_loop()
    failure = OSError(f"{host} has no address")
    for family, *_, address in await loop.getaddrinfo(host, port, type=socket.SOCK_STREAM):
        with contextlib.ExitStack() as unless_connected:
            try:
                connection = unless_connected.enter_context(socket.socket(family))
                _prepare(connection)
                await loop.sock_connect(connection, address)
            except OSError as error:
                failure = error
                continue
            unless_connected.pop_all()
            return connection
    raise failure


async def serve(listener: socket.socket, grpc_port: int, redeem: Redeem | None, silence_secs: float) -> None:
    """Until it is cancelled, which ends all connections."""
    loop = asyncio.get_running_loop()

    async def answer(connection: socket.socket) -> None:
        with connection, contextlib.suppress(OSError):  # the peer finds out by the closing
            _prepare(connection)
            async with asyncio.timeout(silence_secs):
                opening = await _read_opening(connection)
            if opening == HTTP2_PREFACE:
                await _relay(connection, grpc_port)
            elif redeem:
                await redeem(opening, connection)

    async with asyncio.TaskGroup() as connections:
        while True:
            try:
                connection, _ = await loop.sock_accept(listener)
            except OSError as error:  # such as too many open files
                log.warning("the bootstrap port cannot accept a connection: %s", error)
                await asyncio.sleep(0.5)
            else:
                connections.create_task(answer(connection))


def _prepare(connection: socket.socket) -> None:
    connection.setblocking(False)
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)


async def _read_opening(connection: socket.socket) -> bytes:
    opening = b""
    while missing := TICKET_BYTES - len(opening):
        if not (more := await asyncio.get_running_loop().sock_recv(connection, missing)):
            break
        opening += more
    return opening


async def _relay(outer: socket.socket, grpc_port: int) -> None:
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
        target.shutdown(socket.SHUT_RDWR)  # which ends the other way too
