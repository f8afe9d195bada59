"""The routes under /v1."""

import logging
from collections.abc import Sequence
from typing import Any

from corral.domain.access import Caller
from corral.domain.errors import ClientLeft, CorralError, InvalidRequest, NotFound, Unavailable
from corral.domain.usage import Tally
from corral.engines.base import EngineError, TransportError
from corral.engines.grpc import GrpcEngine
from corral.engines.http import HttpEngine
from corral.gateway.exchange import Exchange
from corral.gateway.generation import generate
from corral.gateway.relay import WorkerResponse, relay
from corral.gateway.request import InferenceRequest
from corral.routing.execution import Executor
from corral.routing.policies.base import RouteRequest
from corral.routing.target import Reservation

log = logging.getLogger(__name__)

_CHAT = "/v1/chat/completions"
_COMPLETIONS = "/v1/completions"
_MODELS = "/v1/models"


class Gateway:
    def __init__(self, executor: Executor, max_body_bytes: int, own_via: str) -> None:
        self._own_via = own_via
        self._executor = executor
        self._router = executor.router
        self._max_body_bytes = max_body_bytes
        self._open: set[Exchange] = set()

    @staticmethod
    def serves(path: str) -> bool:
        return path.startswith("/v1/")

    @property
    def open_requests(self) -> int:
        return len(self._open)

    def cut_open_requests(self) -> None:
        for exchange in self._open:
            exchange.interrupt(Unavailable("The router is shutting down", code="shutting_down"))

    async def handle(self, exchange: Exchange, caller: Caller) -> None:
        self._open.add(exchange)
        try:
            await self._dispatch(exchange, caller.models)
        except ClientLeft:
            pass
        except WorkerResponse as response:
            await exchange.respond(response.status, response.content, response.headers)
        except TransportError as error:
            await exchange.fail(EngineError(f"The worker failed: {error.message}", code=error.code))
        except CorralError as error:
            await exchange.fail(error)
        except Exception:
            log.exception("%s %s failed", exchange.method, exchange.path)
            await exchange.fail(CorralError("Internal error; the server's log has the details"))
        finally:
            self._open.remove(exchange)

    async def _dispatch(self, exchange: Exchange, allowed: Sequence[str]) -> None:
        if self._own_via in exchange.headers.get("via", ""):
            raise CorralError("This URL leads back to Corral itself", code="routing_loop", status=508)
        path = exchange.path
        if path in (_CHAT, _COMPLETIONS):
            _require_method(exchange, "POST")
            with self._router.meter.request() as tally:
                await self._infer(exchange, allowed, tally)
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
            raise NotFound(
                f"No such route: {path}. There are {_CHAT}, {_COMPLETIONS} and {_MODELS}", code="unknown_url"
            )

    async def _infer(self, exchange: Exchange, allowed: Sequence[str], tally: Tally) -> None:
        body = await exchange.read_body(self._max_body_bytes)
        request = InferenceRequest.parse(body, is_chat=exchange.path == _CHAT)

        async def call(reservation: Reservation) -> None:
            engine = reservation.engine
            if isinstance(engine, GrpcEngine):
                await generate(exchange, request, reservation, engine, tally)
            else:
                assert isinstance(engine, HttpEngine)
                await relay(exchange, request, reservation, engine, tally)

        async with exchange.interruptible():
            await self._executor.execute(
                RouteRequest(request.model, exchange.headers, allowed), call, lambda: exchange.begun
            )


def _require_method(exchange: Exchange, method: str) -> None:
    if exchange.method != method:
        raise InvalidRequest(f"{exchange.path} takes {method}", code="method_not_allowed", status=405)


def _card(name: str) -> dict[str, Any]:
    return {"id": name, "object": "model", "created": 0, "owned_by": "self_hosted"}
