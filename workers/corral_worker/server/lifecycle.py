"""The worker's main coroutine: bind, register, load, serve, drain."""

import asyncio
import gc
import logging
import signal
import threading
from collections.abc import Callable
from dataclasses import replace
from typing import NoReturn

from grpc import StatusCode

from corral_worker.disaggregation.base import TransferSettings
from corral_worker.disaggregation.receiver import Receiver
from corral_worker.disaggregation.sender import Sender
from corral_worker.engine.model import LoadedModel
from corral_worker.errors import EngineFailed, StartupError, describe
from corral_worker.process import exit_now
from corral_worker.registration.addresses import default_advertised_url
from corral_worker.registration.client import Client
from corral_worker.registration.membership import Membership
from corral_worker.server.context import RequestTracker
from corral_worker.server.metrics import Metrics
from corral_worker.server.roles import WORKERS
from corral_worker.server.service import Service
from corral_worker.settings import Settings

log = logging.getLogger(__name__)

# At shutdown, how long the last statuses get to be sent. It is a limit, since a health watch never ends by itself.
FLUSH_SECS = 1.0

#: The model has loaded, the engine thread has failed, a signal has come, or registration has ended.
Event = LoadedModel | BaseException | signal.Signals | asyncio.Task[None]


async def serve(settings: Settings, on_listening: Callable[[str], None]) -> None:
    """Return after a signal, once requests have ended. Raises `StartupError` or `EngineFailed`."""
    loop = asyncio.get_running_loop()
    events: asyncio.Queue[Event] = asyncio.Queue()
    _watch_signals(loop, events)

    service = Service(settings)
    await service.set_health(False, f"loading {settings.model}")
    server, address = await service.listen()
    if settings.metrics_port is not None:
        service.metrics = Metrics(settings, service.gauges)
        service.metrics.serve(settings.host, settings.metrics_port)
    sender, receiver = await _start_transfers(settings)
    if sender:
        settings = replace(settings, bootstrap_port=sender.port)
    on_listening(f"grpc://{address}")

    membership = joining = None
    if settings.register:
        client = Client(settings.register, settings.admin_key)
        url = settings.advertise_url or default_advertised_url(address)
        membership = Membership(client, url, settings.role, settings.bootstrap_port)
        joining = asyncio.create_task(membership.join())
        joining.add_done_callback(events.put_nowait)

    failures: list[BaseException] = []

    def fail(error: BaseException) -> None:
        failures.append(error)
        events.put_nowait(error)
        service.tracker.abort_all(StatusCode.INTERNAL, _failure_message(error))

    log.info("loading %s", settings.model)
    threading.Thread(
        target=_run_engine, args=(settings, loop, events, service, fail), name="engine", daemon=True
    ).start()
    try:
        while not isinstance(event := await events.get(), signal.Signals):
            if isinstance(event, asyncio.Task):
                event.result()  # raises if the control plane refused this worker
            elif isinstance(event, LoadedModel):
                service.worker = WORKERS[settings.role](settings, event, service.tracker, sender, receiver, fail)
                await service.set_health(True, "serving")
                _log_ready(settings, event)
            elif service.worker is None:
                raise _as_startup_error(settings, event)
            else:
                await _give_up(service, event)
        # Both waits share one deadline, so that the grace period bounds the whole shutdown.
        deadline = loop.time() + settings.shutdown_grace_secs
        if membership and joining:
            joining.cancel()
            await membership.leave(deadline)
        await service.set_health(False, "shutting down")
        await _drain(service.tracker, deadline, settings.shutdown_grace_secs)
        if failures and service.worker:
            await _give_up(service, failures[0])
    finally:
        if sender:
            await sender.close()
        await server.stop(FLUSH_SECS)


async def _give_up(service: Service, error: BaseException) -> NoReturn:
    """Only a new process gets a sound device again, and only an exit makes a supervisor start one."""
    log.error("the engine failed", exc_info=error)
    await service.set_health(False, _failure_message(error))
    service.tracker.abort_all(StatusCode.INTERNAL, _failure_message(error))
    raise EngineFailed(_failure_message(error))


async def _start_transfers(settings: Settings) -> tuple[Sender | None, Receiver | None]:
    backend, host, port = settings.transfer_backend, settings.host, settings.bootstrap_port
    transfer_settings = TransferSettings(
        timeout_secs=settings.room_timeout_secs, mooncake_protocol=settings.mooncake_protocol
    )
    sender = None if port is None else await Sender.start(backend, host, port, transfer_settings)
    return sender, Receiver(backend, host, transfer_settings) if settings.role in ("prefill", "decode") else None


def _run_engine(
    settings: Settings,
    loop: asyncio.AbstractEventLoop,
    events: asyncio.Queue[Event],
    service: Service,
    fail: Callable[[BaseException], None],
) -> None:
    """The engine thread. It loads and runs the language model, so that the event loop stays responsive."""
    try:
        from corral_worker.engine.loader import load_model

        model = load_model(settings)
        gc.collect()
        gc.freeze()  # or each full collection would hold up a step to walk PyTorch
        loop.call_soon_threadsafe(events.put_nowait, model)
        while model.engine:
            outputs = model.engine.step()
            assert service.worker and service.worker.engine  # or no request would have run
            service.worker.engine.take_step(outputs)
            del outputs  # the next step may be long in coming, and these hold KV and images
    except BaseException as error:
        loop.call_soon_threadsafe(fail, error)


def _watch_signals(loop: asyncio.AbstractEventLoop, events: asyncio.Queue[Event]) -> None:
    """The first signal starts a graceful shutdown, and the second exits at once."""
    signalled = False

    def handle(number: signal.Signals) -> None:
        nonlocal signalled
        if signalled:
            exit_now(0)
        signalled = True
        events.put_nowait(number)

    for number in (signal.SIGTERM, signal.SIGINT):
        loop.add_signal_handler(number, handle, number)


async def _drain(tracker: RequestTracker, deadline: float, grace_secs: float) -> None:
    log.info("shutting down")
    try:
        async with asyncio.timeout_at(deadline):
            await tracker.wait_closed()
    except TimeoutError:
        log.warning("ending the requests that are still running after %g s", grace_secs)
        tracker.abort_all(StatusCode.UNAVAILABLE, "the worker shut down before the request finished")


def _as_startup_error(settings: Settings, error: BaseException) -> StartupError:
    if isinstance(error, StartupError):
        return error
    return StartupError(f"cannot load {settings.model}: {describe(error)}")


def _failure_message(error: BaseException) -> str:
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
