"""Connecting to an engine, and saying why that failed."""

import asyncio
import os
import socket
import ssl
from collections.abc import Callable
from functools import cache
from typing import TypeVar

from corral.domain.address import Address
from corral.domain.engine_errors import NotDelivered

P = TypeVar("P", bound=asyncio.Protocol)

CONNECT_TIMEOUT_SECS = 5
# So that a peer that has vanished is noticed within a minute, also while nothing is sent.
_TCP_OPTIONS = {"TCP_KEEPIDLE": 30, "TCP_KEEPINTVL": 10, "TCP_KEEPCNT": 3, "TCP_USER_TIMEOUT": 60_000}


async def connect(make_protocol: Callable[[], P], address: Address) -> P:
    tls = _tls_context(address.scheme) if address.scheme in ("https", "grpcs") else None
    try:
        async with asyncio.timeout(CONNECT_TIMEOUT_SECS):
            loop = asyncio.get_running_loop()
            transport, protocol = await loop.create_connection(make_protocol, address.host, address.port, ssl=tls)
        if not transport.is_closing():
            opened = transport.get_extra_info("socket")
            opened.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
            for name, value in _TCP_OPTIONS.items():
                if hasattr(socket, name):
                    opened.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)
    except OSError as error:
        raise NotDelivered(_explain(error, address)) from None
    return protocol


@cache
def _tls_context(scheme: str) -> ssl.SSLContext:
    is_grpc = scheme == "grpcs"
    context = ssl.create_default_context(cafile=os.environ.get("GRPC_DEFAULT_SSL_ROOTS_FILE_PATH") if is_grpc else None)
    context.set_alpn_protocols(["h2" if is_grpc else "http/1.1"])
    return context


def _explain(error: OSError, address: Address) -> str:
    match error:
        case ssl.SSLCertVerificationError():
            return f"its TLS certificate was refused: {error}"
        case ssl.SSLError():
            return f"the TLS handshake failed: {error}"
        case socket.gaierror():
            return f"the host name {address.host} does not resolve"
        case TimeoutError():
            return f"cannot connect within {CONNECT_TIMEOUT_SECS} s"
    return f"cannot connect: {os.strerror(error.errno).lower() if error.errno else error}"
