"""The life of a worker: bind, register, load, serve, drain."""

import asyncio
import logging
import signal
import threading

import grpc
from grpc_health.v1.health_pb2_grpc import add_HealthServicer_to_server
from smg_grpc_proto.generated.tokenspeed_scheduler_pb2_grpc import add_TokenSpeedSchedulerServicer_to_server

from corral_worker.errors import StartupError, describe
from corral_worker.process import exit_now
from corral_worker.registration.addresses import default_advertised_url
from corral_worker.registration.client import Client
from corral_worker.registration.membership import Membership
from corral_worker.server import listener
from corral_worker.server.health import Health
from corral_worker.server.model import LoadedModel
from corral_worker.server.service import SchedulerService
from corral_worker.server.streams import Streams
from corral_worker.settings import Settings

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
    streams = Streams(capacity=settings.max_running_requests + settings.max_waiting_requests)
    service = SchedulerService(settings, health, streams)
    server = grpc.aio.server(options=listener.OPTIONS)
    add_TokenSpeedSchedulerServicer_to_server(service, server)
    add_HealthServicer_to_server(health.standard_service, server)
    address = listener.bind(server, settings.host, settings.port)
    await server.start()
    print(f"listening on grpc://{address}", flush=True)

    membership = joining = None
    if settings.register:
        client = Client(settings.register, settings.admin_key)
        membership = Membership(client, settings.advertise_url or default_advertised_url(address))
        joining = asyncio.create_task(membership.join())
        joining.add_done_callback(events.put_nowait)

    log.info("loading %s", settings.model)
    arguments = (settings, loop, events, streams, service)
    threading.Thread(target=_run_engine, args=arguments, name="engine", daemon=True).start()
    try:
        while not isinstance(event := await events.get(), signal.Signals):
            if isinstance(event, asyncio.Task):
                event.result()  # raises if the control plane refused this worker
            elif isinstance(event, LoadedModel):
                service.model = event
                await health.set(True, "serving")
                _log_ready(settings, event)
            elif service.model is None:
                raise _as_startup_error(settings, event)
            else:
                log.error("the engine failed; restart this worker", exc_info=event)
                streams.abort_all(grpc.StatusCode.INTERNAL, _failure(event))
                await health.set(False, _failure(event))
        # One grace for both waits, so that whoever sent the signal knows how long to allow.
        deadline = loop.time() + settings.shutdown_grace_secs
        if membership and joining:
            joining.cancel()
            await membership.leave(deadline)
        await health.set(False, "shutting down")
        await _drain(streams, deadline, settings.shutdown_grace_secs)
    finally:
        await server.stop(FLUSH_SECS)


def _run_engine(
    settings: Settings,
    loop: asyncio.AbstractEventLoop,
    events: asyncio.Queue[Event],
    streams: Streams,
    service: SchedulerService,
) -> None:
    """All torch work is on this one thread, so there is one OpenMP pool and the event loop stays free."""
    try:
        from corral_worker.server.startup import load_model

        model = load_model(settings)
        loop.call_soon_threadsafe(events.put_nowait, model)
        model.engine.run(lambda updates: loop.call_soon_threadsafe(service.after_step, model, updates))
    except BaseException as error:
        loop.call_soon_threadsafe(events.put_nowait, error)
        # While draining, `serve` reads no more events.
        loop.call_soon_threadsafe(streams.abort_all, grpc.StatusCode.INTERNAL, _failure(error))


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


async def _drain(streams: Streams, deadline: float, grace_secs: float) -> None:
    log.info("shutting down")
    try:
        async with asyncio.timeout_at(deadline):
            await streams.wait_closed()
    except TimeoutError:
        log.warning("ending the requests that are still running after %g s", grace_secs)
        streams.abort_all(grpc.StatusCode.UNAVAILABLE, "the worker shut down before the request finished")


def _as_startup_error(settings: Settings, error: BaseException) -> StartupError:
    if isinstance(error, StartupError):
        return error
    return StartupError(f"cannot load {settings.model}: {describe(error)}")


def _failure(error: BaseException) -> str:
    return f"the engine failed: {describe(error)[:500]}"  # gRPC limits the size of a status


def _log_ready(settings: Settings, model: LoadedModel) -> None:
    log.info(
        "serving %s on %s in %s with %s kernels: threads %d, context %d tokens, KV cache %d tokens",
        settings.served_model_name,
        model.device,
        model.dtype,
        model.kernels,
        settings.threads,
        model.context_length,
        model.cache_tokens,
    )
