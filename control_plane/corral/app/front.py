"""The ASGI entry point: checks access, then hands over to the gateway, the metrics, the REST API or the UI."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, cast

from litestar import Litestar

from corral.admin import health
from corral.admin.ui.app import serves as ui_serves
from corral.domain.access import Access, Caller, Need, bearer
from corral.domain.errors import CorralError, InvalidRequest, NotFound
from corral.gateway.app import Gateway
from corral.gateway.exchange import Exchange, Receive, Scope, Send
from corral.telemetry.observer import Observer
from corral.telemetry.scraping import CONTENT_TYPE, Source, scrape


@dataclass(frozen=True)
class Front:
    access: Access
    gateway: Gateway | None
    admin: Litestar
    ui: Litestar | None
    observer: Observer
    metrics: Sequence[Source]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if self.ui and ui_serves(scope["path"]):
            # It checks access itself, since it has sessions, and answers a refusal with a page.
            await self.ui(cast(Any, scope), receive if scope["method"] == "GET" else _whole_body(receive), send)
            return
        exchange = Exchange(scope, receive, send)
        if Gateway.serves(exchange.path):
            await self._infer(exchange)
        elif caller := await self._admit(_need(exchange), exchange):
            if exchange.path == "/metrics":
                await self._serve_metrics(exchange)
            else:
                scope["state"] = {"caller": caller}
                await self.admin(cast(Any, scope), _whole_body(receive), send)

    async def _admit(self, need: Need, exchange: Exchange) -> Caller | None:
        """None once the client has been refused."""
        try:
            return self.access.admit(need, bearer(exchange.headers), exchange.headers)
        except CorralError as refusal:
            await exchange.fail(refusal)
            return None

    async def _infer(self, exchange: Exchange) -> None:
        route = Gateway.route_of(exchange.path)
        self.observer.begin(exchange.trail, route, exchange.headers)
        try:
            caller = await self._admit("infer", exchange)
            if caller and self.gateway:
                await self.gateway.handle(exchange, caller)
            elif caller:
                await exchange.fail(NotFound("This process runs no router; see its --only", code="unknown_url"))
        finally:
            self.observer.end(exchange.trail, route)

    async def _serve_metrics(self, exchange: Exchange) -> None:
        if exchange.method in ("GET", "HEAD"):
            await exchange.respond(200, await scrape(self.metrics), [(b"content-type", CONTENT_TYPE)])
        else:
            await exchange.fail(InvalidRequest("/metrics takes GET", code="method_not_allowed", status=405))


def _whole_body(receive: Receive) -> Receive:
    """Litestar would take a body that is cut short for a fault of the server, and log a traceback."""
    is_whole = False

    async def checked() -> Any:
        nonlocal is_whole
        message = await receive()
        if message["type"] == "http.request":
            is_whole = not message.get("more_body")
        elif not is_whole:
            raise InvalidRequest("The body was cut short")
        return message

    return checked


def _need(exchange: Exchange) -> Need:
    if exchange.path in health.PATHS:
        return "nothing"
    return "view" if exchange.method in ("GET", "HEAD") else "change"
