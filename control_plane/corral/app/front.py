"""The ASGI entry point: checks access, then hands over to the gateway, the metrics, the REST API or the UI."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, cast

from litestar import Litestar

from corral.admin import health
from corral.admin.inputs import forget_parsed_inputs
from corral.admin.ui.app import serves as ui_serves
from corral.domain.access import Access, Caller, Need, bearer
from corral.domain.errors import CorralError, InvalidRequest, NotFound
from corral.gateway.apis import error_format
from corral.gateway.exchange import Exchange, Receive, Scope, Send
from corral.gateway.pipeline import Gateway, is_inference_path
from corral.telemetry.scraping import CONTENT_TYPE, Source, scrape

# Anyone may post these forms, and a form is parsed on the event loop.
_OPEN_FORMS = ("/ui/sign-in", "/ui/sign-out")
_MAX_OPEN_FORM_BYTES = 32 << 10
# Parsed, a tiny one takes forty times its size, for as long as its connection is open.
_MAX_QUERY_FIELDS = 2000


@dataclass(frozen=True)
class Front:
    access: Access
    gateway: Gateway | None
    admin: Litestar
    ui: Litestar | None
    metrics: Sequence[Source]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if self.ui and ui_serves(scope["path"]):
            # It checks access itself, since it has sessions, and answers a refusal with a page.
            await _hand_over(self.ui, scope, receive, send)
            return
        exchange = Exchange(scope, receive, send)
        if is_inference_path(exchange.path):
            if self.gateway:
                await self.gateway.serve(exchange)
            elif await self._admit("infer", exchange):
                error = NotFound("This process runs no router: its --only leaves that out", code="unknown_url")
                await exchange.fail(error, error_format(exchange.path))
        elif caller := await self._admit(_need(exchange), exchange):
            if exchange.path == "/metrics":
                await self._serve_metrics(exchange)
            else:
                scope["state"] = {"caller": caller}
                await _hand_over(self.admin, scope, receive, send)

    async def _admit(self, need: Need, exchange: Exchange) -> Caller | None:
        """None once the client has been refused."""
        try:
            return self.access.admit(need, bearer(exchange.headers), exchange.headers)
        except CorralError as refusal:
            await exchange.fail(refusal, error_format(exchange.path))
            return None

    async def _serve_metrics(self, exchange: Exchange) -> None:
        if exchange.method in ("GET", "HEAD"):
            await exchange.respond(200, await scrape(self.metrics), [(b"content-type", CONTENT_TYPE)])
        else:
            await exchange.fail(InvalidRequest("/metrics takes GET", code="method_not_allowed", status=405))


async def _hand_over(app: Litestar, scope: Scope, receive: Receive, send: Send) -> None:
    if scope["query_string"].count(b"&") >= _MAX_QUERY_FIELDS:
        await Exchange(scope, receive, send).fail(InvalidRequest(f"A query may have {_MAX_QUERY_FIELDS} parameters"))
        return
    # Litestar routes a path whatever its slashes.
    is_open_form = "/" + "/".join(filter(None, scope["path"].split("/"))) in _OPEN_FORMS
    size, is_whole = 0, False

    async def checked() -> Any:
        nonlocal size, is_whole
        message = await receive()
        if message["type"] == "http.request":
            size, is_whole = size + len(message.get("body", b"")), not message.get("more_body")
        elif not is_whole:
            # Litestar would take this for a fault of the server, and log a traceback.
            raise InvalidRequest("The body was cut short")
        if is_open_form and size > _MAX_OPEN_FORM_BYTES:
            message = f"The form is larger than {_MAX_OPEN_FORM_BYTES} bytes"
            raise InvalidRequest(message, code="body_too_large", status=413)
        return message

    try:
        await app(cast(Any, scope), receive if scope["method"] == "GET" else checked, send)
    finally:
        forget_parsed_inputs()


def _need(exchange: Exchange) -> Need:
    if exchange.path in health.PATHS:
        return "nothing"
    return "view" if exchange.method in ("GET", "HEAD") else "change"
