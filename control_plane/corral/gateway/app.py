"""The inference routes."""

import logging
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

from corral.domain.access import Caller
from corral.domain.errors import ClientLeft, CorralError, InvalidRequest, NotFound, Unavailable
from corral.engines.base import EngineError, TransportError
from corral.gateway.endpoints import BEGINNINGS, ENDPOINTS, PASS_THROUGH, may_pass_through
from corral.gateway.exchange import Exchange
from corral.gateway.image_desk import ImageDesk, RequestImages
from corral.gateway.inference import Attempt, Inference
from corral.gateway.memory import MemoryLimit, RequestMemory
from corral.gateway.posting import WorkerResponse
from corral.gateway.request import InferenceRequest
from corral.gateway.threads import CLIENT, run_by_size
from corral.routing.admission import Admission
from corral.routing.execution import Executor
from corral.routing.prefixes import PromptBytes
from corral.routing.request import RouteRequest
from corral.telemetry.meter import Tally
from corral.telemetry.metrics import Metric, single
from corral.telemetry.trail import Trail
from corral_common.logs import fields

log = logging.getLogger(__name__)

_MODELS = "/v1/models"
# Scanning a body is this many times as fast as tokenizing it, and below this size is done on the event loop.
_SCAN_SPEEDUP, _INLINE_SCAN_BYTES = 64, 256 << 10
_MODEL_IS_OPTIONAL = ("/generate", "/v1/tokenize", "/v1/detokenize")


class Gateway:
    def __init__(
        self, executor: Executor, admission: Admission | None, image_desk: ImageDesk, max_body_bytes: int, own_via: str
    ) -> None:
        self._own_via = own_via
        self._admission = admission
        self._image_desk = image_desk
        self._executor = executor
        self._router = executor.router
        self._max_body_bytes = max_body_bytes
        self._memory = MemoryLimit(max_body_bytes)
        self._open: set[Exchange] = set()

    @staticmethod
    def serves(path: str) -> bool:
        return path.startswith("/v1/") or path in ENDPOINTS

    @staticmethod
    def route_of(path: str) -> str:
        """A name for metrics, logs and traces, which no client can add to."""
        return path if path in ENDPOINTS or path == _MODELS else "other"

    def metrics(self) -> Iterator[Metric]:
        queued = sum(admission.waiting for admission in (self._admission, self._image_desk.admission) if admission)
        yield single("corral_requests_open", "Inference requests that have not ended.", self.open_requests)
        yield single("corral_requests_queued", "Those that wait at one of the router's limits.", queued)

    @property
    def open_requests(self) -> int:
        return len(self._open)

    def cut_open_requests(self) -> None:
        for exchange in self._open:
            exchange.interrupt(Unavailable("The router is shutting down", code="shutting_down"))

    async def handle(self, exchange: Exchange, caller: Caller) -> None:
        self._open.add(exchange)
        CLIENT.set((caller.name, exchange.client_host))
        try:
            await self._dispatch(exchange, caller.models)
        except ClientLeft:
            pass
        except WorkerResponse as response:
            exchange.trail.note_error(response)
            await exchange.respond(response.status, response.content, response.headers)
        except TransportError as error:
            await exchange.fail(EngineError(f"The {error.who} failed: {error.message}", code=error.code))
        except CorralError as error:
            await exchange.fail(error)
        except RecursionError:
            await exchange.fail(InvalidRequest("The body is nested too deeply", code="invalid_json"))
        except Exception:
            log.exception("%s %s failed", exchange.method, exchange.path, extra=fields(request_id=exchange.trail.id))
            await exchange.fail(CorralError("Internal error; the server's log has the details"))
        finally:
            self._open.remove(exchange)

    async def _dispatch(self, exchange: Exchange, allowed: Sequence[str]) -> None:
        if self._own_via in exchange.headers.get("via", ""):
            raise CorralError("This URL leads back to Corral itself", code="routing_loop", status=508)
        path = exchange.path
        if path in ENDPOINTS or (exchange.method == "POST" and may_pass_through(path)):
            _require_method(exchange, "POST")
            await self._infer(exchange, allowed)
        elif path == _MODELS:
            _require_method(exchange, "GET")
            await exchange.respond_json(
                200, {"object": "list", "data": list(map(_card, self._router.served_names(allowed)))}
            )
        elif path.startswith(f"{_MODELS}/"):
            _require_method(exchange, "GET")
            name = path.removeprefix(f"{_MODELS}/")
            if name not in self._router.served_names(allowed):
                raise self._router.refuse_model(name, allowed)
            await exchange.respond_json(200, _card(name))
        else:
            raise _no_such_route(path)

    async def _infer(self, exchange: Exchange, allowed: Sequence[str]) -> None:
        memory = RequestMemory(self._memory, exchange.interrupt)
        try:
            with Tally(self._router.meter, trail := exchange.trail):
                body = await exchange.read_body(self._max_body_bytes, memory)
                async with exchange.interruptible():
                    request = await _parse(exchange, body)
                    trail.counts, trail.has_one_choice = self._router.counts_of(request.model), request.choices <= 1
                    inference = Inference(request, exchange, RequestImages(self._image_desk, memory))
                    if self._admission:
                        await self._admission.enter()
                    try:
                        await self._serve(inference, allowed, trail)
                    finally:
                        inference.images.leave()
                        if self._admission:
                            self._admission.leave()
        finally:
            memory.release()

    async def _serve(self, inference: Inference, allowed: Sequence[str], trail: Trail) -> None:
        request = inference.request
        model = self._model_of(request, allowed)
        wanted = RouteRequest(model, request.headers, allowed, request.body, streams=request.streams, trail=trail)
        trail.counts = trail.counts or self._router.counts_of(model)
        reading = self._router.find_route(wanted).common_reading
        if reading and reading.tokenizer and (begin := BEGINNINGS.get(request.path)):
            inference.answer = await begin(inference, reading)
            wanted.prompt = inference.answer.prompt_bytes()
            wanted.may_have_images = bool(inference.answer.task.prompts[0].images)
        else:
            wanted.may_have_images = request.may_have_images
            wanted.prompt = PromptBytes(request.prompt)
        endpoint = ENDPOINTS.get(request.path, PASS_THROUGH)
        await self._executor.execute(wanted, lambda plan: endpoint(Attempt(inference, plan)), inference.can_go_on)

    def _model_of(self, request: InferenceRequest, allowed: Sequence[str]) -> str:
        if request.model is not None:
            return request.model
        if request.path in _MODEL_IS_OPTIONAL:
            return self._router.only_model(allowed)
        if request.path in ENDPOINTS:
            raise InvalidRequest("The field 'model' is required", code="missing_required_parameter", param="model")
        raise _no_such_route(request.path)


async def _parse(exchange: Exchange, body: bytes) -> InferenceRequest:
    parse = InferenceRequest.parse if exchange.path in ENDPOINTS else InferenceRequest.parse_any
    work = partial(parse, exchange.path, exchange.query, exchange.headers, body)
    return work() if len(body) <= _INLINE_SCAN_BYTES else await run_by_size(len(body) // _SCAN_SPEEDUP, work)


def _no_such_route(path: str) -> NotFound:
    known = ", ".join([*ENDPOINTS, _MODELS])
    message = f"No such route: {path}. There are {known}, and other POSTs that name a model go to its HTTP workers"
    return NotFound(message, code="unknown_url")


def _require_method(exchange: Exchange, method: str) -> None:
    if exchange.method != method:
        raise InvalidRequest(f"{exchange.path} takes {method}", code="method_not_allowed", status=405)


def _card(name: str) -> dict[str, Any]:
    return {"id": name, "object": "model", "created": 0, "owned_by": "self_hosted"}
