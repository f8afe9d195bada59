"""Sending Corral's own request to named workers, through the same code as a client's."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from cachetools import TTLCache

from corral.dispatch.clients import Connect
from corral.dispatch.failover import Failover
from corral.dispatch.router import Router, RouterSettings
from corral.dispatch.tokenizers import Tokenizers
from corral.domain.checks import CheckRequest, CheckResponse
from corral.domain.engine_reports import EngineInfo
from corral.domain.errors import CorralError
from corral.domain.snapshot import Snapshot
from corral.domain.specs import ROLES, ModelSettings
from corral.domain.workers import Worker
from corral.gateway.apis import APIS
from corral.gateway.exchange import Exchange
from corral.gateway.generation.images import ImageLoader, RequestImages
from corral.gateway.request import ClientRequest
from corral.prompts.tokenizer import Tokenizer
from corral.routing.request import RouteRequest

_KEPT_TOKENIZERS, _KEEP_SECS = 32, 900


class DirectSender:
    """Each request gets a router of its own, which knows only its workers. So it is in no count, circuit or drain."""

    def __init__(self, settings: RouterSettings, connect: Connect, tokenizers: Tokenizers, images: ImageLoader) -> None:
        # At random, so that each data-parallel rank gets its turn.
        self._settings = replace(settings, policies=dict.fromkeys(ROLES, "random"))
        self._connect, self._tokenizers, self._images = connect, tokenizers, images
        #: Where no router keeps them, each check would load its tokenizer again.
        self._kept: TTLCache[str, Tokenizer | None] = TTLCache(_KEPT_TOKENIZERS, _KEEP_SECS)

    async def send(self, workers: Sequence[Worker], settings: ModelSettings, check: CheckRequest) -> CheckResponse:
        """One try, whatever the workers' statuses. They are a regular worker, or one for each role."""
        router, body = Router(self._settings, self._connect, self._tokenizers, _Unreported()), bytearray()

        async def collect(message: dict[str, Any]) -> None:
            body.extend(message.get("body", b""))

        scope = {"method": "POST", "path": check.path, "query_string": b"", "headers": ()}
        exchange, route = Exchange(scope, _no_body, collect), RouteRequest(check.model, {})
        exchange.context.check = check.name
        try:
            only_images = ModelSettings(max_image_tiles=settings.max_image_tiles)
            await router.apply(Snapshot(0, {w.id: _in_service(w) for w in workers}, {check.model: only_images}))
            self._kept.update(router.tokenizers)
            with RequestImages(self._images, exchange.context, lambda size: None) as images:
                api = APIS[check.path](ClientRequest.parse(check.path, "", {}, check.body), exchange, images)
                await api.preprocess(route, router.table.find(route).common_config)
                async with Failover(router, route, exchange.context, check.body).attempt() as attempt:
                    await api.serve(attempt)
        except CorralError as error:
            return CheckResponse(error=error, failed_worker_id=route.failed[-1].worker.id if route.failed else None)
        finally:
            await router.close()
        return CheckResponse(bytes(body))


class _Unreported:
    """Whoever sent the request judges how it went."""

    def circuit_opened(self, worker: Worker, cause: str) -> None: ...
    def circuit_closed(self, worker: Worker) -> None: ...
    def request_blocked(self, fingerprint: str, secs: float, request_id: str, dead: Sequence[Worker]) -> None: ...
    def engine_described(self, worker: Worker, info: EngineInfo) -> None: ...


def _in_service(worker: Worker) -> Worker:
    return replace(worker, lifecycle="active", health_error=None, failing_check=None, cut=False)


async def _no_body() -> None:
    raise AssertionError("the body is given whole")
