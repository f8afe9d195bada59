"""An inference request, from top to bottom."""

import logging
from collections.abc import Iterator
from dataclasses import dataclass

from corral.dispatch.admission import Admission, Slot
from corral.dispatch.router import Router
from corral.domain.access import Access, bearer
from corral.domain.engine_errors import EngineError, TransportError
from corral.domain.errors import ClientLeft, CorralError, InvalidRequest, NotFound, Unavailable
from corral.gateway.apis import APIS, error_format, find_api
from corral.gateway.apis.base import Api
from corral.gateway.apis.responses.api import RESPONSES_PATH, STORED_RESPONSE_PATH, serve_stored, use_history
from corral.gateway.apis.responses.history import History, ResponseStore
from corral.gateway.chat_reader import read_refusal
from corral.gateway.exchange import Exchange
from corral.gateway.generation.images import ImageLoader, RequestImages
from corral.gateway.keep_alive import send_keep_alives
from corral.gateway.key_limits import KeyLimiter
from corral.gateway.limits import MemoryLimit, RequestMemory
from corral.gateway.model_list import MODELS_PATH, serve_models
from corral.gateway.proxy import WorkerResponse
from corral.gateway.request import parse_request
from corral.gateway.serving import serve_model, serve_route
from corral.gateway.threads import CLIENT
from corral.routing.prefixes import TOKEN_BYTES
from corral.telemetry.meter import MeteredRequest
from corral.telemetry.metrics import Metric, single
from corral.telemetry.observer import Observer
from corral_common.logs import fields

log = logging.getLogger(__name__)


@dataclass
class Gateway:
    router: Router
    access: Access
    observer: Observer
    #: None without a limit on the requests that run at once.
    admission: Admission | None
    images: ImageLoader
    max_body_bytes: int
    #: What this process adds to the Via header of its own requests.
    own_via: str
    responses: ResponseStore
    limiter: KeyLimiter

    def __post_init__(self) -> None:
        self._memory = MemoryLimit(self.max_body_bytes)
        self._open: set[Exchange] = set()

    async def serve(self, exchange: Exchange) -> None:
        router, context, path = self.router, exchange.context, exchange.path
        # A fixed set of names, so that no client can add a series to the metrics.
        route_name = path if path in APIS or path == MODELS_PATH else "other"
        self.observer.begin(context, route_name, exchange.headers)
        self._open.add(exchange)
        admitted = None
        slot = Slot(self.admission, context) if self.admission else None
        try:
            # Authenticate
            context.caller = caller = self.access.admit("infer", bearer(exchange.headers), exchange.headers)
            CLIENT.set((caller.name, exchange.client_host))
            if self.own_via in exchange.headers.get("via", ""):
                raise CorralError("This URL leads back to Corral itself", code="routing_loop", status=508)
            if (api_type := find_api(exchange.method, path)) is None:
                await self._serve_lookup(exchange)
                return
            _require_method(exchange, "POST")

            with (
                MeteredRequest(router.meter, context),
                RequestMemory(self._memory, exchange.interrupt) as memory,
                RequestImages(self.images, context, memory.add) as images,
            ):
                async with exchange.interruptible():
                    # Parse
                    body = await exchange.read_body(self.max_body_bytes, memory)
                    request = await parse_request(exchange, body, takes_forms=api_type is Api)
                    context.counts, context.has_one_choice = router.counts_of(request.model), request.choices <= 1

                    # Limit
                    if budget := self.limiter.budget_of(caller.key_id):
                        estimate = budget.estimate(len(request.prompt) // TOKEN_BYTES, request.max_tokens)
                        if not self.limiter.admit_at_once(budget, exchange, estimate):
                            await self.limiter.admit(budget, exchange, estimate)
                        admitted = budget, request.max_tokens
                    if slot:
                        await slot.take(len(request.prompt) // TOKEN_BYTES)
                    api = api_type(request, exchange, images)
                    name = self._model_of(api)
                    if path.startswith(RESPONSES_PATH):
                        await use_history(api, self._history(exchange, memory))

                    # Preprocess, queue, select, dispatch and stream
                    try:
                        if not router.snapshot.find_route(name):
                            await serve_model(router, api, name, caller.models, slot)
                            return
                    except (NotFound, Unavailable):
                        # A model's name or alias may have become a route while the request waited.
                        if exchange.begun or not router.snapshot.find_route(name):
                            raise
                    await serve_route(router, api, name, slot)
        except Exception as error:
            await _report(exchange, error)
        finally:
            if slot:
                slot.end()

            # Account
            if admitted:
                admitted[0].end(context, admitted[1])
            exchange.end_keep_alives()
            self._open.remove(exchange)
            self.observer.end(context, route_name)

    async def keep_streams_alive(self, interval_secs: float | None) -> None:
        await send_keep_alives(self._open, interval_secs)

    @property
    def open_requests(self) -> int:
        return len(self._open)

    def cut_open_requests(self) -> None:
        for exchange in self._open:
            exchange.interrupt(Unavailable("The router is shutting down", code="shutting_down"))

    def metrics(self) -> Iterator[Metric]:
        queued = sum(admission.waiting for admission in (self.admission, self.images.slots) if admission)
        queued += self.router.queues.waiting
        yield from self.router.queues.metrics()
        yield from self.limiter.metrics()
        yield single("corral_requests_open", "Inference requests that have not ended.", self.open_requests)
        yield single("corral_requests_queued", "Those that wait at one of the router's limits.", queued)

    def _history(self, exchange: Exchange, memory: RequestMemory) -> History:
        # By the key itself, since a revoked key's name can be used again.
        key = bearer(exchange.headers) if exchange.context.caller.role else None
        return History(self.responses, key or "", memory, self.max_body_bytes)

    async def _serve_lookup(self, exchange: Exchange) -> None:
        """The routes that need no worker."""
        path = exchange.path
        if path == MODELS_PATH or path.startswith(f"{MODELS_PATH}/"):
            _require_method(exchange, "GET")
            await serve_models(exchange, self.router.table)
        elif exchange.method in ("GET", "DELETE") and (found := STORED_RESPONSE_PATH.fullmatch(path)):
            with RequestMemory(self._memory, exchange.interrupt) as memory:
                memory.end_upload()
                await serve_stored(exchange, found[1], self._history(exchange, memory))
        else:
            raise _no_such_route(path)

    def _model_of(self, api: Api) -> str:
        if api.request.model is not None:
            return api.request.model
        if api.is_model_optional:
            return self.router.table.only_model(api.exchange.context.caller.models)
        if api.request.path in APIS:
            raise InvalidRequest("The field 'model' is required", code="missing_required_parameter", param="model")
        raise _no_such_route(api.request.path)


def is_inference_path(path: str) -> bool:
    return path.startswith("/v1/") or path in APIS


async def _report(exchange: Exchange, error: Exception) -> None:
    match error:
        case ClientLeft():
            return
        case WorkerResponse() if not exchange.has_status:
            exchange.context.record_error(error)
            await exchange.respond(error.status, error.content, error.headers)
            return
        case WorkerResponse():
            error = EngineError(read_refusal(error)[0], status=error.status)
        case TransportError():
            error = EngineError(f"The {error.who} failed: {error.message}", code=error.code)
        case CorralError():
            pass
        case RecursionError():
            error = InvalidRequest("The body is nested too deeply", code="invalid_json")
        case _:
            log.exception("%s %s failed", exchange.method, exchange.path, extra=fields(request_id=exchange.context.id))
            error = CorralError("Internal error; the server's log has the details")
    await exchange.fail(error, error_format(exchange.path, exchange.headers))


def _no_such_route(path: str) -> NotFound:
    known = ", ".join([*APIS, MODELS_PATH])
    message = f"No such route: {path}. There are {known}, and other POSTs that name a model go to its HTTP workers"
    return NotFound(message, code="unknown_url")


def _require_method(exchange: Exchange, method: str) -> None:
    if exchange.method != method:
        raise InvalidRequest(f"{exchange.path} takes {method}", code="method_not_allowed", status=405)
