"""The HTTP server: start-up, signals and graceful shutdown."""

import asyncio
import errno
import gc
import os
import resource
import signal
import socket
import sys
import threading
import time
from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from contextlib import AbstractAsyncContextManager, AsyncExitStack, asynccontextmanager, contextmanager, suppress
from functools import partial
from typing import TYPE_CHECKING, cast

import click
import uvicorn
import uvloop

from corral.app.connection import Clients, Connection, Timeouts
from corral.app.data_dir import DataDir
from corral.app.settings import Settings
from corral.app.startup_fleet import apply_at_start
from corral.app.tls_listener import TlsListener
from corral.app.wiring import ControlPlane, control_plane
from corral.domain.address import Address
from corral.domain.errors import StartupError
from corral.drivers.base import Driver
from corral_common.logs import set_up_logging

if TYPE_CHECKING:
    from corral.app.tls import Certificates, ServerTls

#: A context that is entered before the server starts, and exited once the last request has ended.
#: It is given a function that stops the server.
Lifespan = Callable[[ControlPlane, Callable[[], None]], AbstractAsyncContextManager[None]]

_BACKLOG = 2048
_ERROR_FLUSH_SECS = 1
# Longer than load balancers keep idle connections, so that they never reuse one that is being closed.
_KEEP_ALIVE_SECS = 75
_MAX_OPEN_FILES = 65_536
_ALLOCATIONS_PER_COLLECTION = 20_000
_SWITCH_SECS = 0.0001
_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)
_CLEAN_UP_SECS = 2


class _Server(uvicorn.Server):
    _tls_listener: TlsListener | None = None

    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        # uvicorn would raise the signal again after a clean stop, and so not exit with 0.
        yield

    async def serve_tls(self, listener: socket.socket, tls: "ServerTls", clients: Clients, timeouts: Timeouts) -> None:
        self.config.load()
        connection = partial(Connection, self.config, self.server_state, {}, timeouts=timeouts, clients=clients)
        self._tls_listener = TlsListener(listener, tls, connection, clients, timeouts.read_secs)
        await self.serve([])

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        if self._tls_listener:
            await self._tls_listener.close()
        await super().shutdown(sockets)


@asynccontextmanager
async def _announce(plane: ControlPlane, stop: Callable[[], None]) -> AsyncIterator[None]:
    click.echo(f"Corral is serving at {plane.url}")
    yield


def serve(settings: Settings, lifespan: Lifespan = _announce, drivers: Sequence[Driver] = ()) -> None:
    set_up_logging("corral", settings.log_format, settings.log_level)
    _raise_open_file_limit()
    # A signal during start-up cancels it.
    with _listen(settings.host, settings.port) as listener, suppress(asyncio.CancelledError):
        uvloop.run(_serve(settings, DataDir(settings.data_dir), listener, lifespan, drivers))


async def _serve(
    settings: Settings, data_dir: DataDir, listener: socket.socket, lifespan: Lifespan, drivers: Sequence[Driver]
) -> None:
    signalled = asyncio.Event()
    certificates = _load_certificates(settings) if settings.names_certificates else None
    tls, clients = certificates.server if certificates else None, Clients()
    address = Address("https" if tls else "http", *listener.getsockname()[:2])
    timeouts = Timeouts(settings.header_read_timeout_secs, settings.send_timeout_secs)
    async with AsyncExitStack() as stack:
        with _interruptible_start(then=signalled.set):
            plane = await stack.enter_async_context(control_plane(settings, data_dir, address, certificates, drivers))
            await apply_at_start(settings, plane.fleet)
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
                backlog=_BACKLOG,
                timeout_keep_alive=_KEEP_ALIVE_SECS,
            )
        )
        _tune_interpreter()
        async with lifespan(plane, signalled.set):
            stopper = asyncio.create_task(_stop_when(signalled, server, plane, settings.shutdown_grace_period_secs))
            try:
                await (server.serve_tls(listener, tls, clients, timeouts) if tls else server.serve([listener]))
            finally:
                stopper.cancel()


def _load_certificates(settings: Settings) -> "Certificates":
    from corral.app.tls import Certificates  # late, to keep start-up quick and small

    return Certificates(settings)


@contextmanager
def _interruptible_start(then: Callable[[], None]) -> Iterator[None]:
    """Within the block, a signal cancels the task and then exits the process. Afterwards, a signal calls `then`.

    Start-up may be blocked in a database driver, where no Python handler runs. So a thread waits for the signal.
    """
    loop, task = asyncio.get_running_loop(), asyncio.current_task()
    assert task is not None
    reader, writer = socket.socketpair()
    writer.setblocking(False)

    def watch() -> None:
        with reader:
            while (received := reader.recv(1)) and received[0] not in _STOP_SIGNALS:
                pass
        if received:
            with suppress(RuntimeError):  # the loop has closed
                loop.call_soon_threadsafe(task.cancel)
            time.sleep(_CLEAN_UP_SECS)
            os._exit(0)

    threading.Thread(target=watch, name="start-up-signals", daemon=True).start()
    previous = signal.set_wakeup_fd(writer.fileno())
    for number in _STOP_SIGNALS:
        loop.add_signal_handler(number, then)
    try:
        yield
    finally:
        signal.set_wakeup_fd(previous)
        writer.close()


async def _stop_when(signalled: asyncio.Event, server: uvicorn.Server, plane: ControlPlane, grace_secs: float) -> None:
    await signalled.wait()
    signalled.clear()
    server.should_exit = True
    plane.fleet.stopping.set()
    gateway = plane.app.gateway
    if gateway and (count := gateway.open_requests):
        click.echo(f"Stopping once {count} open request(s) have ended. Signal again to abort them.", err=True)
    with suppress(TimeoutError):
        await asyncio.wait_for(signalled.wait(), grace_secs)
    if gateway:
        gateway.cut_open_requests()
    await asyncio.sleep(_ERROR_FLUSH_SECS)
    # The remaining clients are not reading, or have not finished sending.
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
    # Start-up objects are never freed, so garbage collection need not scan them.
    gc.freeze()
    # Each full collection walks the whole fleet, and by default a large fleet's probes trigger one every few seconds.
    gc.set_threshold(_ALLOCATIONS_PER_COLLECTION)
    # The SQL writer needs the GIL several times for each statement, and by default a busy loop keeps it for 5 ms.
    sys.setswitchinterval(_SWITCH_SECS)


def _raise_open_file_limit() -> None:
    # Each stream takes two sockets, and the usual soft limit is 1,024.
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = _MAX_OPEN_FILES if hard == resource.RLIM_INFINITY else min(hard, _MAX_OPEN_FILES)
    with suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, wanted), hard))
