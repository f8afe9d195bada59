"""The life of a worker: bind, register, load, serve, drain."""

import asyncio
import logging
import signal
import threading
from dataclasses import replace

import grpc
from grpc_health.v1.health_pb2_grpc import add_HealthServicer_to_server

from corral_worker.errors import StartupError, describe
from corral_worker.process import exit_now
from corral_worker.registration.addresses import default_advertised_url
from corral_worker.registration.client import Client
from corral_worker.registration.membership import Membership
from corral_worker.scheduler.request import Update
from corral_worker.server import listener
from corral_worker.server.calls import Calls
from corral_worker.server.health import Health
from corral_worker.server.model import LoadedModel
from corral_worker.server.service import Services
from corral_worker.server.worker import Links, Worker
from corral_worker.settings import Settings
from corral_worker.transfer.backends import create_receiver, start_source
from corral_worker.transfer.base import Limits

log = logging.getLogger(__name__)

# For the last statuses to be sent. A health watch never ends by itself.
FLUSH_SECS = 1.0

Event = LoadedModel | BaseException | signal.Signals | asyncio.Task[None]


async def serve(settings: Settings) -> None:
    """Return after a signal, once requests have ended. Raises `StartupError` if it cannot load or register."""
    loop = asyncio.get_running_loop()
    events: asyncio.Queue[Event] = asyncio.Queue()
    _watch_signals(loop, events)

    health = Health()
    await health.set(False, f"loading {settings.model}")
    calls = Calls(settings.role, capacity=settings.max_running_requests + settings.max_waiting_requests)
    services = Services(health)
    server = listener.create_server(settings.grpc_max_message_mb)
    services.add_to(server)
    add_HealthServicer_to_server(health.standard_service, server)
    address = listener.bind(server, settings.host, settings.port)
    if settings.metrics_port is not None:
        from corral_worker.server.metrics import serve_metrics

        services.metrics = serve_metrics(settings, settings.metrics_port, health, lambda: services.worker)
    await server.start()
    links = await _open_links(settings)
    if links.source:
        settings = replace(settings, bootstrap_port=links.source.port)
    print(f"listening on grpc://{address}", flush=True)

    membership = joining = None
    if settings.register:
        client = Client(settings.register, settings.admin_key)
        url = settings.advertise_url or default_advertised_url(address)
        membership = Membership(client, url, settings.role, settings.bootstrap_port)
        joining = asyncio.create_task(membership.join())
        joining.add_done_callback(events.put_nowait)

    log.info("loading %s", settings.model)
    arguments = (settings, loop, events, calls, services)
    threading.Thread(target=_run_engine, args=arguments, name="engine", daemon=True).start()
    try:
        while not isinstance(event := await events.get(), signal.Signals):
            if isinstance(event, asyncio.Task):
                event.result()  # raises if the control plane refused this worker
            elif isinstance(event, LoadedModel):
                services.worker = Worker(settings, event, calls, links)
                await health.set(True, "serving")
                _log_ready(settings, event)
            elif services.worker is None:
                raise _as_startup_error(settings, event)
            else:
                log.error("the engine failed; restart this worker", exc_info=event)
                calls.abort_all(grpc.StatusCode.INTERNAL, _failure(event))
                await health.set(False, _failure(event))
        # One grace for both waits, so that whoever sent the signal knows how long to allow.
        deadline = loop.time() + settings.shutdown_grace_secs
        if membership and joining:
            joining.cancel()
            await membership.leave(deadline)
        await health.set(False, "shutting down")
        await _drain(calls, deadline, settings.shutdown_grace_secs)
    finally:
        if links.source:
            await links.source.close()
        await server.stop(FLUSH_SECS)


async def _open_links(settings: Settings) -> Links:
    backend, host, limits = settings.transfer_backend, settings.host, Limits(timeout_secs=settings.room_timeout_secs)
    port = settings.bootstrap_port
    return Links(
        source=None if port is None else await start_source(backend, host, port, limits),
        receiver=create_receiver(backend, host, limits) if settings.role in ("prefill", "decode") else None,
    )


def _run_engine(
    settings: Settings,
    loop: asyncio.AbstractEventLoop,
    events: asyncio.Queue[Event],
    calls: Calls,
    services: Services,
) -> None:
    """All of the language model's work is on this one thread, so the event loop stays free."""

    def after_step(updates: list[Update]) -> None:
        assert services.worker  # or no request would have run
        services.worker.after_step(updates)

    try:
        from corral_worker.server.startup import load_model

        model = load_model(settings)
        loop.call_soon_threadsafe(events.put_nowait, model)
        if model.engine:
            model.engine.run(lambda updates: loop.call_soon_threadsafe(after_step, updates))
    except BaseException as error:
        loop.call_soon_threadsafe(events.put_nowait, error)
        # While draining, `serve` reads no more events.
        loop.call_soon_threadsafe(calls.abort_all, grpc.StatusCode.INTERNAL, _failure(error))


def _watch_signals(loop: asyncio.AbstractEventLoop, events: asyncio.Queue[Event]) -> None:
    signalled = False

    def handle(number: signal.Signals) -> None:
        nonlocal signalled
        if signalled:
            exit_now(0)
        signalled = True
        events.put_nowait(number)

    for number in (signal.SIGTERM, signal.SIGINT):
        loop.add_signal_handler(number, handle, number)


async def _drain(calls: Calls, deadline: float, grace_secs: float) -> None:
    log.info("shutting down")
    try:
        async with asyncio.timeout_at(deadline):
            await calls.wait_closed()
    except TimeoutError:
        log.warning("ending the requests that are still running after %g s", grace_secs)
        calls.abort_all(grpc.StatusCode.UNAVAILABLE, "the worker shut down before the request finished")


def _as_startup_error(settings: Settings, error: BaseException) -> StartupError:
    if isinstance(error, StartupError):
        return error
    return StartupError(f"cannot load {settings.model}: {describe(error)}")


def _failure(error: BaseException) -> str:
    return f"the engine failed: {describe(error)[:500]}"  # gRPC limits the size of a status


def _log_ready(settings: Settings, model: LoadedModel) -> None:
    log.info(
        "serving %s as %s on %s in %s with %s kernels: threads %d, context %d tokens, KV cache %d tokens",
        settings.served_model_name,
        settings.role,
        model.device,
        model.dtype,
        model.kernels,
        settings.threads,
        model.context_length,
        model.cache_tokens,
    )
