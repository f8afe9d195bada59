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
from typing import TYPE_CHECKING

import click
import uvloop

from corral.app.data_dir import DataDir
from corral.app.http_server import BACKLOG, serve_http
from corral.app.processes.member import Member
from corral.app.settings import Settings
from corral.app.startup_fleet import apply_at_start
from corral.app.supervisor import Supervisor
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

_MAX_OPEN_FILES = 65_536
_ALLOCATIONS_PER_COLLECTION = 20_000
_SWITCH_SECS = 0.0001
_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)
_CLEAN_UP_SECS = 2


@asynccontextmanager
async def _announce(plane: ControlPlane, stop: Callable[[], None]) -> AsyncIterator[None]:
    click.echo(f"Corral is serving at {plane.url}")
    yield


def serve(settings: Settings, lifespan: Lifespan = _announce, drivers: Sequence[Driver] = ()) -> None:
    prepare_process(settings)
    run = _serve if settings.router_processes == 1 else _supervise
    # A signal during start-up cancels it.
    with _listen(settings.host, settings.port) as listener, suppress(asyncio.CancelledError):
        uvloop.run(run(settings, listener, lifespan, drivers))


def prepare_process(settings: Settings) -> None:
    set_up_logging("corral", settings.log_format, settings.log_level)
    _raise_open_file_limit()


async def _serve(settings: Settings, listener: socket.socket, lifespan: Lifespan, drivers: Sequence[Driver]) -> None:
    signals = _Signals()
    async with AsyncExitStack() as stack:
        with interruptible_start(then=signals.receive):
            plane, tls = await open_plane(stack, settings, listener, drivers)
            await apply_at_start(settings, plane.fleet)
        async with lifespan(plane, signals.stopping.set):
            warner = asyncio.create_task(_warn_of_open_requests(signals.stopping, plane))
            stack.callback(warner.cancel)
            await serve_http(settings, plane, listener, tls, signals.stopping, signals.aborting)


async def _supervise(
    settings: Settings, listener: socket.socket, lifespan: Lifespan, drivers: Sequence[Driver]
) -> None:
    signals = _Signals()
    async with AsyncExitStack() as stack:
        with interruptible_start(then=signals.receive):
            supervisor = await stack.enter_async_context(Supervisor(settings, listener))
            plane, _ = await open_plane(stack, settings, listener, drivers)
            await apply_at_start(settings, plane.fleet)
            await supervisor.start(plane)
        async with lifespan(plane, signals.stopping.set):
            await signals.stopping.wait()
            plane.fleet.stopping.set()
            _warn(await supervisor.stop())
            aborter = asyncio.create_task(signals.aborting.wait())
            aborter.add_done_callback(lambda _: supervisor.abort())
            await supervisor.wait()
            aborter.cancel()


async def open_plane(
    stack: AsyncExitStack,
    settings: Settings,
    listener: socket.socket,
    drivers: Sequence[Driver] = (),
    member: Member | None = None,
) -> tuple[ControlPlane, "ServerTls | None"]:
    data_dir = DataDir(settings.data_dir)
    certificates = _load_certificates(settings) if settings.names_certificates else None
    tls = certificates.server if certificates else None
    address = Address("https" if tls else "http", *listener.getsockname()[:2])
    plane = await stack.enter_async_context(control_plane(settings, data_dir, address, certificates, drivers, member))
    _tune_interpreter()
    return plane, tls


class _Signals:
    """The first stops the server, and the second aborts its open requests."""

    def __init__(self) -> None:
        self.stopping, self.aborting = asyncio.Event(), asyncio.Event()

    def receive(self) -> None:
        (self.aborting if self.stopping.is_set() else self.stopping).set()


async def _warn_of_open_requests(stopping: asyncio.Event, plane: ControlPlane) -> None:
    await stopping.wait()
    _warn(plane.app.gateway.open_requests if plane.app.gateway else 0)


def _warn(open_requests: int) -> None:
    if open_requests:
        click.echo(f"Stopping once {open_requests} open request(s) have ended. Signal again to abort them.", err=True)


def _load_certificates(settings: Settings) -> "Certificates":
    from corral.app.tls import Certificates  # late, to keep start-up quick and small

    return Certificates(settings)


@contextmanager
def interruptible_start(then: Callable[[], None]) -> Iterator[None]:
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


def _listen(host: str, port: int) -> socket.socket:
    try:
        family, *_, address = min(socket.getaddrinfo(host.strip("[]"), port, type=socket.SOCK_STREAM))
        return socket.create_server(address, family=family, backlog=BACKLOG)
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
