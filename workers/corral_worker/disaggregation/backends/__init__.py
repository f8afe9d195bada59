"""Transfer backends, which move a payload's bytes once the sender and the receiver have met."""

import socket
from collections.abc import Callable, Sequence
from contextlib import AbstractAsyncContextManager
from typing import Protocol

from corral_protos.transfer_pb2 import Offer
from corral_worker.disaggregation.backends.mooncake import MooncakeBackend
from corral_worker.disaggregation.backends.tcp import TcpBackend
from corral_worker.disaggregation.base import TransferSettings
from corral_worker.errors import StartupError


class TransferBackend(Protocol):
    name: str

    def offer(self, buffers: Sequence[memoryview]) -> AbstractAsyncContextManager[Offer]:
        """On the sender: make the buffers fetchable until the context ends, and give an offer with its route set."""

    async def serve_connection(self, ticket: bytes, connection: socket.socket) -> None:
        """On the sender: handle a connection to the bootstrap port that is not gRPC."""

    async def fetch(self, host: str, port: int, offer: Offer, buffers: Sequence[memoryview]) -> None:
        """On the receiver: fill the buffers, or raise `OSError` or `TransferError`."""


BACKENDS: dict[str, Callable[[str, TransferSettings], TransferBackend]] = {
    TcpBackend.name: TcpBackend,
    MooncakeBackend.name: MooncakeBackend,
}


def create_backend(name: str, host: str, settings: TransferSettings) -> TransferBackend:
    """`host` is the one that this worker listens on. Raises `StartupError`."""
    if name not in BACKENDS:
        raise StartupError(f"unknown transfer backend {name!r}: choose {' or '.join(BACKENDS)}")
    return BACKENDS[name](host.strip("[]"), settings)
