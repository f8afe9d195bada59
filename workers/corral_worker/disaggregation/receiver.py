"""The client of the Transfer service: claims a room on another worker, and fetches its payload."""

import asyncio
import json
import traceback
from collections.abc import Sequence
from contextlib import ExitStack, suppress

import numpy as np

from corral_protos.transfer_pb2 import Claim, Offer, Receipt, ReceiverMessage, SourceMessage, Waiting
from corral_worker.disaggregation.backends import create_backend
from corral_worker.disaggregation.base import DEFAULT_SETTINGS, Payload, TransferError, TransferSettings
from corral_worker.disaggregation.connections import ConnectionPool, SenderConnection
from corral_worker.disaggregation.grpc_links import call_sender
from corral_worker.disaggregation.links import KeptConnection, Link
from corral_worker.sockets import join_host_port

# How long a failed fetch waits for the sender's error message, which is more useful than its own.
SENDER_ERROR_SECS = 2.0
_WAITING, _RECEIPT = ReceiverMessage(waiting=Waiting()), ReceiverMessage(receipt=Receipt())


class _Stale(Exception):
    """The sender had closed the connection before it was used again."""


class Receiver:
    def __init__(self, backend: str, host: str, settings: TransferSettings = DEFAULT_SETTINGS) -> None:
        self._backend = create_backend(backend, host, settings)
        self._peer_timeout_secs = settings.peer_timeout_secs
        self._connections = ConnectionPool(settings.peer_timeout_secs)

    async def claim(self, host: str, port: int, room: int) -> Payload:
        """Raises `TransferError`, which names the sender. Cancelling it frees the room."""
        host = host.strip("[]")
        failed_peers: Sequence[str] = ()
        try:
            return await self._claim(host, port, room)
        except asyncio.CancelledError as error:
            traceback.clear_frames(error.__traceback__)  # the task keeps its error, and these frames the buffers
            raise
        except TransferError as error:
            reason, failed_peers = str(error), error.failed_peers
        except TimeoutError:
            reason = f"the source gave no sign of life for {self._peer_timeout_secs:g} s"
        except (OSError, UnicodeError) as error:
            reason = f"the source cannot be reached ({error})"
        except MemoryError as error:
            reason = str(error)
        raise TransferError(f"cannot get room {room} from {join_host_port(host, port)}: {reason}", failed_peers)

    async def close(self) -> None:
        self._connections.close()

    async def _claim(self, host: str, port: int, room: int) -> Payload:
        claim = ReceiverMessage(claim=Claim(room=room, backend=self._backend.name))
        while idle := self._connections.take_idle((host, port)):
            with suppress(_Stale):
                return await self._take_and_keep(idle, host, port, claim, was_idle=True)
        if connection := await self._connections.open((host, port)):
            return await self._take_and_keep(connection, host, port, claim, was_idle=False)
        async with call_sender(join_host_port(host, port), self._peer_timeout_secs) as link:
            await link.write(claim)
            return await self._take(link, host, port, await link.read())

    async def _take_and_keep(
        self, connection: SenderConnection, host: str, port: int, claim: ReceiverMessage, *, was_idle: bool
    ) -> Payload:
        """After any failure the connection is closed, which also tells the sender."""
        with ExitStack() as unless_taken:
            unless_taken.enter_context(connection.socket)
            try:
                await connection.write(claim)
                first = await connection.read()
            except ConnectionError:
                if was_idle:
                    raise _Stale from None
                raise
            payload = await self._take(connection, host, port, first)
            unless_taken.pop_all()
        self._connections.keep((host, port), connection)
        return payload

    async def _take(self, link: Link[SourceMessage], host: str, port: int, first: SourceMessage) -> Payload:
        message = await _after_heartbeats(link, first)
        if not message.HasField("offer"):
            raise TransferError("the source offered nothing")
        buffers = allocate(message.offer.sizes)
        if message.offer.inline and isinstance(link, KeptConnection):
            await _read_pieces(link, buffers)
        else:
            await self._fetch(link, host, port, message.offer, buffers)
        return Payload(json.loads(message.offer.header_json), buffers)

    async def _fetch(
        self, link: Link[SourceMessage], host: str, port: int, offer: Offer, buffers: list[memoryview]
    ) -> None:
        """The bytes come another way, so they are good only if the sender then reports no error."""

        async def fetch() -> None:
            await self._backend.fetch(host, port, offer, buffers)
            await link.write(_RECEIPT)

        async def read_outcome() -> None:
            await _after_heartbeats(link, await link.read())

        fetching, ending = asyncio.create_task(fetch()), asyncio.create_task(read_outcome())
        try:
            await asyncio.wait([fetching, ending], return_when=asyncio.FIRST_COMPLETED)
            if not ending.done() and fetching.exception():
                await asyncio.wait([ending], timeout=SENDER_ERROR_SECS)
                await (ending if ending.done() else fetching)
            await ending
            await fetching
        finally:
            _abandon(fetching)
            _abandon(ending)
            await asyncio.wait([ending])  # it must let go of the socket before that is closed


def allocate(sizes: Sequence[int]) -> list[memoryview]:
    # Unlike a bytearray, this is not zeroed first, and it gets huge pages.
    return [np.empty(size, np.uint8).data for size in sizes]


async def _after_heartbeats(link: Link[SourceMessage], message: SourceMessage) -> SourceMessage:
    """Answers heartbeats until another message arrives. Raises an outcome that has an error."""
    while message.HasField("waiting"):
        await link.write(_WAITING)
        message = await link.read()
    if message.outcome.HasField("error"):
        raise TransferError(message.outcome.error, tuple(message.outcome.failed_peers))
    return message


async def _read_pieces(connection: SenderConnection, buffers: list[memoryview]) -> None:
    is_first = True
    for rest in buffers:
        while rest:
            if not is_first:
                await connection.write(_WAITING)
                await asyncio.sleep(0)  # other tasks get to run between pieces
            size = (await _after_heartbeats(connection, await connection.read())).piece_bytes
            if not 0 < size <= len(rest):
                raise TransferError("the source sent other bytes than it offered")
            await connection.read_into(rest[:size])
            rest, is_first = rest[size:], False
    await connection.write(_RECEIPT)


def _abandon(task: asyncio.Task[object]) -> None:
    task.cancel()
    task.add_done_callback(_discard_error)


def _discard_error(task: asyncio.Task[object]) -> None:
    """Otherwise asyncio logs the error, and its frames keep the buffers alive until the next garbage collection."""
    try:
        task.result()
    except (Exception, asyncio.CancelledError) as error:
        traceback.clear_frames(error.__traceback__)
