"""Binding and connecting TCP sockets, by IPv4 address, IPv6 address or host name."""

import asyncio
import contextlib
import errno
import socket


def join_host_port(host: str, port: int) -> str:
    host = host.strip("[]")
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def check_bindable(host: str, port: int) -> None:
    """Raise `OSError` if any of the host's addresses has the port in use, or if none can be bound."""
    addresses = socket.getaddrinfo(host.strip("[]"), port, type=socket.SOCK_STREAM)
    failures = 0
    for family, kind, _, _, address in addresses:
        try:
            with socket.socket(family, kind) as probe:
                probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
                probe.bind(address)
        except OSError as error:
            failures += 1
            if error.errno == errno.EADDRINUSE or failures == len(addresses):
                raise


def listen(host: str, port: int) -> socket.socket:
    host = host.strip("[]")
    if host in ("0.0.0.0", "::") and socket.has_dualstack_ipv6():  # as gRPC does for the worker's main port
        listener = socket.create_server(("::", port), family=socket.AF_INET6, dualstack_ipv6=True, backlog=1024)
    else:
        family, *_, address = min(socket.getaddrinfo(host, port, type=socket.SOCK_STREAM))  # IPv4 first
        listener = socket.create_server(address, family=family, backlog=1024)
    listener.setblocking(False)
    return listener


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
