"""Listening, and stopping gracefully."""

import asyncio
import errno
import gc
import resource
import socket
import sys
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import AbstractAsyncContextManager, AsyncExitStack, asynccontextmanager, contextmanager, suppress
from functools import partial
from typing import cast

import click
import uvicorn
import uvloop

from corral.app.connection import Clients, Connection, Timeouts
from corral.app.data_dir import DataDir
from corral.app.settings import Settings
from corral.app.signals import interruptible_start
from corral.app.startup_fleet import apply_at_start
from corral.app.wiring import ControlPlane, control_plane
from corral.domain.address import Address
from corral.domain.errors import StartupError
from corral_common.logs import set_up_logging

#: Runs beside the server: entered before it serves, and left once the last request has ended.
#: It is given a function that stops the server.
Companion = Callable[[ControlPlane, Callable[[], None]], AbstractAsyncContextManager[None]]

_BACKLOG = 2048
_LAST_WORDS_SECS = 1
# Longer than load balancers keep idle connections, so that they never reuse one that is being closed.
_KEEP_ALIVE_SECS = 75
_MOST_OPEN_FILES = 65_536
_ALLOCATIONS_PER_COLLECTION = 20_000
_SWITCH_SECS = 0.0001


class _Server(uvicorn.Server):
    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        # uvicorn would raise the signal again after a clean stop, and so not exit with 0.
        yield


@asynccontextmanager
async def _announce(plane: ControlPlane, stop: Callable[[], None]) -> AsyncIterator[None]:
    click.echo(f"Corral is serving at {plane.url}")
    yield


def serve(settings: Settings, companion: Companion = _announce) -> None:
    set_up_logging("corral", settings.log_format, settings.log_level)
    _raise_open_file_limit()
    # A signal during start-up cancels it.
    with _listen(settings.host, settings.port) as listener, suppress(asyncio.CancelledError):
        uvloop.run(_serve(settings, DataDir(settings.data_dir), listener, companion))


async def _serve(settings: Settings, data_dir: DataDir, listener: socket.socket, companion: Companion) -> None:
    signalled = asyncio.Event()
    address = Address("http", *listener.getsockname()[:2])
    timeouts = Timeouts(settings.header_read_timeout_secs, settings.send_timeout_secs)
    async with AsyncExitStack() as stack:
        with interruptible_start(then=signalled.set):
            plane = await stack.enter_async_context(control_plane(settings, data_dir, address))
            await apply_at_start(settings, plane.fleet)
        server = _Server(
            uvicorn.Config(
                plane.front,
                interface="asgi3",
                http=cast(type[Connection], partial(Connection, timeouts=timeouts, clients=Clients())),
                ws="none",
                lifespan="off",
                log_config=None,
                access_log=False,
                proxy_headers=False,
                server_header=False,
                backlog=_BACKLOG,
                timeout_keep_alive=_KEEP_ALIVE_SECS,
            )
        )
        _tune_interpreter()
        async with companion(plane, signalled.set):
            stopper = asyncio.create_task(_stop_when(signalled, server, plane, settings.shutdown_grace_period_secs))
            try:
                await server.serve([listener])
            finally:
                stopper.cancel()


async def _stop_when(signalled: asyncio.Event, server: uvicorn.Server, plane: ControlPlane, grace_secs: float) -> None:
    await signalled.wait()
    signalled.clear()
    server.should_exit = True
    plane.fleet.stopping.set()
    gateway = plane.front.gateway
    if gateway and (count := gateway.open_requests):
        click.echo(f"Stopping once {count} open request(s) have ended. Signal again to cut them.", err=True)
    with suppress(TimeoutError):
        await asyncio.wait_for(signalled.wait(), grace_secs)
    if gateway:
        gateway.cut_open_requests()
    await asyncio.sleep(_LAST_WORDS_SECS)
    # What is left are clients that do not read, or never finish sending.
    for connection in list(server.server_state.connections):
        connection.transport.abort()


def _listen(host: str, port: int) -> socket.socket:
    try:
        family, *_, address = min(socket.getaddrinfo(host.strip("[]"), port, type=socket.SOCK_STREAM))
        return socket.create_server(address, family=family, backlog=_BACKLOG)
    except UnicodeError:
        raise StartupError(f"Cannot listen on {host}: it is not a host name") from None
    except OSError as error:
        if error.errno == errno.EADDRINUSE:
            raise StartupError(f"Port {port} on {host} is already in use. Pass another --port") from None
        raise StartupError(f"Cannot listen on {host} port {port}: {error.strerror}") from None


def _tune_interpreter() -> None:
    # What start-up made lives for ever, so the collector need not pause requests to look at it.
    gc.freeze()
    # Each full collection walks the whole fleet, and by default a large fleet's probes set one off every few seconds.
    gc.set_threshold(_ALLOCATIONS_PER_COLLECTION)
    # The SQL writer needs the GIL several times for each statement, and by default a busy loop keeps it for 5 ms.
    sys.setswitchinterval(_SWITCH_SECS)


def _raise_open_file_limit() -> None:
    # Each stream takes two sockets, and the usual soft limit is 1,024.
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = _MOST_OPEN_FILES if hard == resource.RLIM_INFINITY else min(hard, _MOST_OPEN_FILES)
    with suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, wanted), hard))
