"""Binding and connecting TCP sockets, by IPv4 address, IPv6 address or host name."""

import asyncio
import contextlib
import errno
import os
import socket


def join_host_port(host: str, port: int) -> str:
    host = host.strip("[]")
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def listen_on_all(host: str, port: int) -> list[socket.socket]:
    """On each of the host's addresses that can be bound. Raises `OSError` if none can, or one has the port in use."""
    found = socket.getaddrinfo(host.strip("[]"), port, type=socket.SOCK_STREAM)
    listeners: list[socket.socket] = []
    failure = None
    for _, address in sorted({(family, str(address[0])) for family, *_, address in found}):
        try:
            listeners.append(listen(address, listeners[0].getsockname()[1] if listeners else port))
        except OSError as error:
            failure = error
            if error.errno == errno.EADDRINUSE and port:
                raise
    if failure and not listeners:
        raise failure
    return listeners


def listen(host: str, port: int) -> socket.socket:
    host = host.strip("[]")
    if host in ("0.0.0.0", "::") and socket.has_dualstack_ipv6():
        listener = socket.create_server(("::", port), family=socket.AF_INET6, dualstack_ipv6=True, backlog=1024)
    else:
        family, *_, address = min(socket.getaddrinfo(host, port, type=socket.SOCK_STREAM))  # IPv4 first
        listener = socket.create_server(address, family=family, backlog=1024)
    listener.setblocking(False)
    return listener


def why_not_listening(error: OSError | UnicodeError) -> str:
    """Without the address, which `socket.create_server` adds to its errors."""
    if isinstance(error, OSError) and error.errno and not isinstance(error, socket.gaierror):
        return os.strerror(error.errno)
    return getattr(error, "strerror", None) or str(error)


async def connect(host: str, port: int) -> socket.socket:
    """Tries each of the host's addresses in turn."""
    loop = asyncio.get_running_loop()
    failure = OSError(f"{host} has no address")
    for family, *_, address in await loop.getaddrinfo(host, port, type=socket.SOCK_STREAM):
        with contextlib.ExitStack() as unless_connected:
            try:
                connection = unless_connected.enter_context(socket.socket(family))
                configure_connection(connection)
                await loop.sock_connect(connection, address)
            except OSError as error:
                failure = error
                continue
            unless_connected.pop_all()
            return connection
    raise failure


def configure_connection(connection: socket.socket) -> None:
    connection.setblocking(False)
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
