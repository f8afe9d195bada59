"""The transfer backend for Mooncake's transfer engine, with which the receiver reads the sender's memory."""

import asyncio
import contextlib
import functools
import os
import socket
from collections.abc import AsyncIterator, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from corral_protos.transfer_pb2 import MooncakeRoute, Offer
from corral_worker.disaggregation.base import TransferError, TransferSettings
from corral_worker.errors import StartupError
from corral_worker.sockets import join_host_port

# A read cannot be cancelled, so this bounds what an abandoned fetch still transfers.
CHUNK_BYTES = 64 * 2**20
# Poll, because Mooncake's blocking calls spin and take a core from the transfer.
POLL_SECS = 0.001
DONE, RUNNING = 1, 0
_RDMA_ADAPTERS = Path("/dev/infiniband")


class MooncakeEngine:
    """Mooncake's engine, and the memory that is registered with it."""

    def __init__(self, host: str, protocol: str = "tcp") -> None:
        if protocol == "tcp":
            os.environ["MC_FORCE_TCP"] = "1"  # or it takes any RDMA adapter, whatever protocol it is given
        elif not any(_RDMA_ADAPTERS.glob("*")):  # it would silently take TCP
            raise StartupError(f"--mooncake-protocol rdma needs an RDMA adapter, and {_RDMA_ADAPTERS} has none")
        os.environ.setdefault("MC_LOG_LEVEL", "ERROR")
        # A peer's registered memory changes with every payload, so it must not be cached.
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
        if self.native.initialize(join_host_port(host, 0), "P2PHANDSHAKE", protocol, ""):
            raise StartupError(f"Mooncake's transfer engine cannot start on {host}")
        self.registered: dict[int, int] = {}  # start address to end address

    def overlaps(self, buffer: memoryview) -> bool:
        start = _address(buffer)
        return any(start < end and other < start + len(buffer) for other, end in self.registered.items())

    @contextlib.contextmanager
    def register(self, buffer: memoryview) -> Iterator[int]:
        """Yields the buffer's address."""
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
def shared_engine(host: str, protocol: str) -> MooncakeEngine:
    """One per process, since an engine's ports and threads cannot be closed."""
    return MooncakeEngine(host, protocol)


class MooncakeBackend:
    name = "mooncake"

    def __init__(self, host: str, settings: TransferSettings) -> None:
        self._engine = shared_engine(host, settings.mooncake_protocol)
        self._timeout_secs = settings.timeout_secs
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

    async def serve_connection(self, ticket: bytes, connection: socket.socket) -> None:
        """Mooncake has its own ports, so the connection is just closed."""

    async def fetch(self, host: str, port: int, offer: Offer, buffers: Sequence[memoryview]) -> None:
        peer = join_host_port(host, offer.mooncake.port)
        for buffer, address in zip(buffers, offer.mooncake.addresses, strict=True):
            for start in range(0, len(buffer), CHUNK_BYTES):
                # Mooncake writes to the chunk until the read ends, so an uncancelled task must keep it alive.
                read = asyncio.create_task(self._read(peer, address + start, buffer[start : start + CHUNK_BYTES]))
                self._reads.add(read)
                read.add_done_callback(self._reads.discard)
                await asyncio.wait([read], timeout=self._timeout_secs)
                if not (read.done() and read.result()):
                    raise TransferError(f"Mooncake cannot read from {peer}")

    async def _read(self, peer: str, remote: int, chunk: memoryview) -> bool:
        native = self._engine.native
        with self._engine.register(chunk) as local:
            # In a thread, since it blocks during the handshake.
            batch = await asyncio.to_thread(native.batch_transfer_async_read, peer, [local], [remote], [len(chunk)])
            if not batch:
                return False
            while (status := native.transfer_check_status(batch)) == RUNNING:  # noqa: ASYNC110
                await asyncio.sleep(POLL_SECS)
            return bool(status == DONE)


def _address(buffer: memoryview) -> int:
    return int(np.frombuffer(buffer, np.uint8).ctypes.data)
