"""What a back end does: it moves a parcel's bytes, once the two sides have met over gRPC."""

from collections.abc import Sequence
from contextlib import AbstractAsyncContextManager
from typing import Protocol

from corral_protos.transfer_pb2 import Offer


class Carrier(Protocol):
    name: str

    def offer(self, buffers: Sequence[memoryview]) -> AbstractAsyncContextManager[Offer]:
        """On the source: an offer with its route set. The buffers can be fetched until the context ends."""

    async def fetch(self, host: str, port: int, offer: Offer, buffers: Sequence[memoryview]) -> None:
        """On the receiver: fill the buffers, or raise `OSError` or `TransferError`."""


def address_of(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
