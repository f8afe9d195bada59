"""Connecting to an engine, and saying why that failed."""

import asyncio
import os
import socket
import ssl
from collections.abc import Callable
from typing import TypeVar

from corral.domain.address import Address
from corral.domain.engine_errors import NotDelivered
from corral.transport.tls import SCHEMES, SILENT_REFUSAL_HINT, ClientTls, explain

P = TypeVar("P", bound=asyncio.Protocol)

CONNECT_TIMEOUT_SECS = 5
# So that a peer that has vanished is noticed within a minute, also while nothing is sent.
_TCP_OPTIONS = {"TCP_KEEPIDLE": 30, "TCP_KEEPINTVL": 10, "TCP_KEEPCNT": 3, "TCP_USER_TIMEOUT": 60_000}


async def connect(make_protocol: Callable[[], P], address: Address, tls: ClientTls) -> P:
    context = tls.context(address.scheme) if address.scheme in SCHEMES else None
    try:
        async with asyncio.timeout(CONNECT_TIMEOUT_SECS):
            loop = asyncio.get_running_loop()
            transport, protocol = await loop.create_connection(make_protocol, address.host, address.port, ssl=context)
        if not transport.is_closing():
            opened = transport.get_extra_info("socket")
            opened.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
            for name, value in _TCP_OPTIONS.items():
                if hasattr(socket, name):
                    opened.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)
    except OSError as error:
        raise NotDelivered(_explain(error, address)) from None
    return protocol


def _explain(error: OSError, address: Address) -> str:
    match error:
        case ssl.SSLError():
            return explain(error)
        case ConnectionResetError() if address.scheme in SCHEMES:
            return f"it closed the connection during the TLS handshake; {SILENT_REFUSAL_HINT}"
        case socket.gaierror():
            return f"the host name {address.host} does not resolve"
        case TimeoutError():
            return f"cannot connect within {CONNECT_TIMEOUT_SECS} s"
    return f"cannot connect: {os.strerror(error.errno).lower() if error.errno else error}"


async def wait_readable(sock: socket.socket) -> None:
    loop, readable = asyncio.get_running_loop(), asyncio.Event()
    loop.add_reader(sock.fileno(), readable.set)
    try:
        await readable.wait()
    finally:
        loop.remove_reader(sock.fileno())
