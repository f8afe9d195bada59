"""Serving a control plane's app on a socket, until it is told to stop."""

import asyncio
import socket
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import TYPE_CHECKING, cast

import uvicorn

from corral.app.connection import Clients, Connection, Timeouts
from corral.app.listener import Listener
from corral.app.processes.counters import Column
from corral.app.settings import Settings
from corral.app.wiring import ControlPlane

if TYPE_CHECKING:
    from corral.app.tls import ServerTls

BACKLOG = 2048
_ERROR_FLUSH_SECS = 1
# Longer than load balancers keep idle connections, so that they never reuse one that is being closed.
_KEEP_ALIVE_SECS = 75


class _Server(uvicorn.Server):
    _listener: Listener | None = None

    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        # uvicorn would raise the signal again after a clean stop, and so not exit with 0.
        yield

    async def serve_by(self, listen: Callable[[Callable[[], Connection]], Listener]) -> None:
        """With a listener of Corral's own."""
        self.config.load()
        self._listener = listen(
            partial(cast(Callable[..., Connection], self.config.http), self.config, self.server_state, {})
        )
        await self.serve([])

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        if self._listener:
            await self._listener.close()
        await super().shutdown(sockets)


async def serve_http(
    settings: Settings,
    plane: ControlPlane,
    listener: socket.socket,
    tls: "ServerTls | None",
    stopping: asyncio.Event,
    aborting: asyncio.Event,
) -> None:
    member, timeouts = plane.app.member, Timeouts(settings.header_read_timeout_secs, settings.send_timeout_secs)
    clients = Clients(partial(member.set, Column.OPEN_CONNECTIONS)) if member else Clients()
    server = _Server(
        uvicorn.Config(
            plane.edge,
            interface="asgi3",
            http=cast(type[Connection], partial(Connection, timeouts=timeouts, clients=clients)),
            ws="none",
            lifespan="off",
            log_config=None,
            access_log=False,
            proxy_headers=False,
            server_header=False,
            backlog=BACKLOG,
            timeout_keep_alive=_KEEP_ALIVE_SECS,
        )
    )
    stopper = asyncio.create_task(_stop_when(stopping, aborting, server, plane, settings.shutdown_grace_period_secs))
    try:
        if tls or member:
            accept = member.accept if member else None
            await server.serve_by(lambda connect: Listener(listener, tls, connect, clients, timeouts.read_secs, accept))
        else:
            await server.serve([listener])
    finally:
        stopper.cancel()


async def _stop_when(
    stopping: asyncio.Event, aborting: asyncio.Event, server: uvicorn.Server, plane: ControlPlane, grace_secs: float
) -> None:
    await stopping.wait()
    server.should_exit = True
    plane.fleet.stopping.set()
    if plane.app.member:
        plane.app.member.set(Column.IS_SERVING, False)
    with suppress(TimeoutError):
        await asyncio.wait_for(aborting.wait(), grace_secs)
    if plane.app.gateway:
        plane.app.gateway.cut_open_requests()
    await asyncio.sleep(_ERROR_FLUSH_SECS)
    # The remaining clients are not reading, or have not finished sending.
    for connection in list(server.server_state.connections):
        connection.transport.abort()
