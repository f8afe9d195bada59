"""Accepting connections, with TLS or in turns with other processes.

The event loop's own server has one fixed certificate and no limit on handshakes, and takes every connection it can.
"""

import asyncio
import logging
import socket
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import TYPE_CHECKING

from corral.app.connection import Clients, error_response
from corral.domain.errors import InvalidRequest
from corral.transport.sockets import wait_readable

if TYPE_CHECKING:
    from corral.app.tls import ServerTls

log = logging.getLogger(__name__)

_HANDSHAKE_RECORD = b"\x16"
# Allowed even at the connection limit, since a connection can only replace an idle one once it has shaken hands.
_MIN_HANDSHAKES = 32
_ACCEPT_RETRY_SECS = 0.1
_LINGER_SECS = 1
# This would cut the end of a response to a slow reader. `Connection` ends a closing connection when it should.
_CLOSE_TIMEOUT_SECS = 86_400


Accept = Callable[[socket.socket], Awaitable[socket.socket]]


async def _accept_any(listener: socket.socket) -> socket.socket:
    return (await asyncio.get_running_loop().sock_accept(listener))[0]


class Listener:
    def __init__(
        self,
        listener: socket.socket,
        tls: "ServerTls | None",
        make_connection: Callable[[], asyncio.Protocol],
        clients: Clients,
        timeout_secs: float,
        accept: Accept | None = None,
    ) -> None:
        self._listener, self._next_client = listener, accept or _accept_any
        self._tls = tls
        self._make_connection = make_connection
        self._clients = clients
        self._timeout_secs = timeout_secs
        self._loop = asyncio.get_running_loop()
        #: The oldest are first.
        self._handshakes: dict[asyncio.Task[None], None] = {}
        listener.setblocking(False)
        self._accepting = asyncio.create_task(self._accept())

    async def close(self) -> None:
        tasks = [self._accepting, *self._handshakes]
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
        self._listener.close()

    async def _accept(self) -> None:
        while True:
            try:
                client = await self._next_client(self._listener)
            except OSError as error:
                log.debug("Cannot accept a connection: %s", error)
                await asyncio.sleep(_ACCEPT_RETRY_SECS)
                continue
            while self._tls and len(self._handshakes) >= max(self._clients.room, _MIN_HANDSHAKES):
                oldest = next(iter(self._handshakes))
                del self._handshakes[oldest]
                oldest.cancel()
            handshake = asyncio.create_task(self._shake_hands(client))
            self._handshakes[handshake] = None
            handshake.add_done_callback(lambda done: self._handshakes.pop(done, None))

    async def _shake_hands(self, client: socket.socket) -> None:
        client.setblocking(False)
        try:
            with client:  # the transport, once there is one, has taken over the descriptor
                if self._tls is None:
                    await self._loop.connect_accepted_socket(
                        self._make_connection, socket.socket(fileno=client.detach())
                    )
                    return
                async with asyncio.timeout(self._timeout_secs):
                    if await self._peek(client) != _HANDSHAKE_RECORD:
                        await self._refuse_plain_text(client)
                        return
                    await self._loop.connect_accepted_socket(
                        self._make_connection,
                        socket.socket(fileno=client.detach()),
                        ssl=self._tls.context,
                        ssl_handshake_timeout=self._timeout_secs,
                        ssl_shutdown_timeout=_CLOSE_TIMEOUT_SECS,
                    )
        except OSError as error:
            log.debug("A client's TLS handshake failed: %r", error)

    async def _peek(self, client: socket.socket) -> bytes:
        await wait_readable(client)
        return client.recv(1, socket.MSG_PEEK)

    async def _refuse_plain_text(self, client: socket.socket) -> None:
        error = InvalidRequest("This port serves TLS: use https://", code="tls_required")
        await self._loop.sock_sendall(client, error_response(error, ""))
        client.shutdown(socket.SHUT_WR)
        # Closing with input unread would reset the connection, and the client could lose the answer.
        with suppress(TimeoutError):
            async with asyncio.timeout(_LINGER_SECS):
                while await self._loop.sock_recv(client, 1 << 16):
                    pass
