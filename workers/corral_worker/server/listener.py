"""The gRPC server's options and port."""

import errno
import socket

import grpc

from corral_worker.errors import StartupError

_OPTIONS = (
    # With SO_REUSEPORT, a second worker would silently share the port.
    ("grpc.so_reuseport", 0),
    # Routers ping idle connections as often as every 10 s; by default that gets them disconnected.
    ("grpc.keepalive_permit_without_calls", 1),
    ("grpc.http2.min_ping_interval_without_data_ms", 5000),
)


def create_server(max_message_mb: int) -> grpc.aio.Server:
    return grpc.aio.server(options=(*_OPTIONS, ("grpc.max_receive_message_length", max_message_mb << 20)))


def bind(server: grpc.aio.Server, host: str, port: int) -> str:
    """Returns the address as `host:port`, with the port that was picked if it was 0."""
    host = host.strip("[]")
    url_host = f"[{host}]" if ":" in host else host
    try:
        # gRPC gives no reason when it fails, and is content with just one of a name's addresses.
        _check_free(host, port)
        return f"{url_host}:{server.add_insecure_port(f'{url_host}:{port}')}"
    except (OSError, RuntimeError, UnicodeError) as error:
        reason = getattr(error, "strerror", None) or error
        raise StartupError(f"cannot listen on {url_host}:{port}: {reason}") from error


def _check_free(host: str, port: int) -> None:
    """Raise if any of the host's addresses is taken, or none can be bound."""
    addresses = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)
    failures = []
    for family, kind, _, _, address in addresses:
        try:
            with socket.socket(family, kind) as probe:
                probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
                probe.bind(address)
        except OSError as error:
            failures.append(error)
            if error.errno == errno.EADDRINUSE or len(failures) == len(addresses):
                raise
