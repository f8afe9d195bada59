"""The back end that moves the bytes with Mooncake's transfer engine: the receiver reads the source's memory."""

import asyncio
import contextlib
import functools
import os
from collections.abc import AsyncIterator, Iterator, Sequence
from typing import Any

import numpy as np

from corral_protos.transfer_pb2 import MooncakeRoute, Offer
from corral_worker.errors import StartupError
from corral_worker.transfer.base import Limits, TransferError
from corral_worker.transfer.carrier import address_of

# A read cannot be cancelled, so this is what an abandoned fetch still moves.
PIECE_BYTES = 64 * 2**20
# The engine's own waiting calls spin, and take a core from the transfer.
POLL_SECS = 0.001
DONE, RUNNING = 1, 0


class Engine:
    """Mooncake's engine, and the memory that is registered with it."""

    def __init__(self, host: str) -> None:
        os.environ.setdefault("MC_LOG_LEVEL", "ERROR")
        # What a peer has registered changes with every parcel.
        os.environ.setdefault("MC_DISABLE_METACACHE", "1")
        if ":" in host:
            os.environ.setdefault("MC_USE_IPV6", "1")
        try:
            from mooncake.engine import TransferEngine
        except ImportError as error:
            raise StartupError(
                f"--transfer-backend mooncake needs `pip install '.[mooncake]'`, and the system's libibverbs1, "
                f"libnuma1 and libcurl4: {error}"
            ) from error
        self.native: Any = TransferEngine()
        if self.native.initialize(address_of(host, 0), "P2PHANDSHAKE", "tcp", ""):
            raise StartupError(f"Mooncake's transfer engine cannot start on {host}")
        self.registered: dict[int, int] = {}  # from start to end

    def overlaps(self, buffer: memoryview) -> bool:
        start = _address(buffer)
        return any(start < end and other < start + len(buffer) for other, end in self.registered.items())

    @contextlib.contextmanager
    def register(self, buffer: memoryview) -> Iterator[int]:
        """Gives the buffer's address."""
        if not buffer:
            yield 0
            return
        start = _address(buffer)
        if self.native.register_memory(start, len(buffer)):
            raise TransferError(f"Mooncake cannot register {len(buffer)} bytes")
        self.registered[start] = start + len(buffer)
        try:
            yield start
        finally:
            del self.registered[start]
            self.native.unregister_memory(start)


@functools.cache
def shared_engine(host: str) -> Engine:
    """An engine has ports and threads, and no way to close them."""
    return Engine(host)


class MooncakeCarrier:
    name = "mooncake"

    def __init__(self, host: str, limits: Limits) -> None:
        self._engine = shared_engine(host)
        self._timeout_secs = limits.timeout_secs
        self._reads: set[asyncio.Task[bool]] = set()

    @contextlib.asynccontextmanager
    async def offer(self, buffers: Sequence[memoryview]) -> AsyncIterator[Offer]:
        route = MooncakeRoute(port=self._engine.native.get_rpc_port())
        with contextlib.ExitStack() as registrations:
            for buffer in buffers:
                # Memory cannot be registered twice, and a cached embedding may be in two rooms.
                if self._engine.overlaps(buffer):
                    buffer = (await asyncio.to_thread(np.array, buffer)).data
                route.addresses.append(registrations.enter_context(self._engine.register(buffer)))
            yield Offer(mooncake=route)

    async def fetch(self, host: str, port: int, offer: Offer, buffers: Sequence[memoryview]) -> None:
        peer = address_of(host, offer.mooncake.port)
        for buffer, address in zip(buffers, offer.mooncake.addresses, strict=True):
            for start in range(0, len(buffer), PIECE_BYTES):
                # The engine writes to the piece until the read ends, so a task that is never cancelled keeps it.
                read = asyncio.create_task(self._read(peer, address + start, buffer[start : start + PIECE_BYTES]))
                self._reads.add(read)
                read.add_done_callback(self._reads.discard)
                await asyncio.wait([read], timeout=self._timeout_secs)
                if not (read.done() and read.result()):
                    raise TransferError(f"Mooncake cannot read from {peer}")

    async def _read(self, peer: str, remote: int, piece: memoryview) -> bool:
        native = self._engine.native
        with self._engine.register(piece) as local:
            # It blocks for the handshake.
            batch = await asyncio.to_thread(native.batch_transfer_async_read, peer, [local], [remote], [len(piece)])
            if not batch:
                return False
            while (status := native.transfer_check_status(batch)) == RUNNING:  # noqa: ASYNC110
                await asyncio.sleep(POLL_SECS)
            return bool(status == DONE)


def _address(buffer: memoryview) -> int:
    return int(np.frombuffer(buffer, np.uint8).ctypes.data)
