"""The root ASGI app: checks access, then dispatches to the gateway, the metrics, the REST API or the UI."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from typing import Any, cast

from litestar import Litestar

from corral.admin import health
from corral.admin.fleets import PLAN_PATH
from corral.admin.inputs import forget_parsed_inputs
from corral.admin.ui.app import LazyUi
from corral.admin.ui.app import serves as ui_serves
from corral.app.processes.member import Member
from corral.domain.access import Access, Caller, Need, bearer
from corral.domain.errors import CorralError, InvalidRequest, NotFound
from corral.gateway.apis import APIS, error_format
from corral.gateway.exchange import Exchange, Receive, Scope, Send
from corral.gateway.pipeline import Gateway, is_inference_path
from corral.telemetry.metrics import Source

App = Callable[[Scope, Receive, Send], Awaitable[None]]

# These need no key, and forms are parsed on the event loop, so they get a small size limit.
_PUBLIC_FORMS = ("/ui/sign-in", "/ui/sign-out")
_MAX_PUBLIC_FORM_BYTES = 32 << 10
# A parsed query field can take forty times its size in memory, for as long as its connection is open.
_MAX_QUERY_FIELDS = 2000


@dataclass(frozen=True)
class RootApp:
    access: Access
    gateway: Gateway | None
    admin: Litestar
    ui: LazyUi | None
    metrics: Sequence[Source]
    #: Set if other processes serve the same port.
    member: Member | None = None

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if self.ui and ui_serves(scope["path"]):
            # The UI checks access itself: it has sessions, and renders errors as pages.
            await _call_litestar(await self.ui.get(), scope, receive, self._as_one_server(send))
            return
        exchange = Exchange(scope, receive, send)
        if is_inference_path(exchange.path):
            if self.gateway:
                await self.gateway.serve(exchange)
            elif await self._admit("infer", exchange):
                error = NotFound("This process runs no router: its --only leaves that out", code="unknown_url")
                await exchange.fail(error, error_format(exchange.path, exchange.headers))
        elif caller := await self._admit(_need(exchange), exchange):
            if exchange.path == "/metrics":
                await self._serve_metrics(exchange)
            else:
                scope["state"] = {"caller": caller}
                await _call_litestar(self.admin, scope, receive, self._as_one_server(send))

    def has_routes_under(self, segment: str) -> bool:
        paths = ["/ui", "/metrics", *APIS, *(route.path for route in self.admin.routes)]
        return any(path.split("/")[1] == segment for path in paths)

    def _as_one_server(self, send: Send) -> Send:
        if (member := self.member) is None:
            return send

        async def send_once_true_of_all(message: Any) -> None:
            await member.await_siblings()
            await send(message)

        return send_once_true_of_all

    async def _admit(self, need: Need, exchange: Exchange) -> Caller | None:
        """The caller, or None after sending an error response."""
        try:
            return self.access.admit(need, bearer(exchange.headers), exchange.headers)
        except CorralError as error:
            await exchange.fail(error, error_format(exchange.path, exchange.headers))
            return None

    async def _serve_metrics(self, exchange: Exchange) -> None:
        from corral.telemetry.exposition import gather, render  # late, to keep start-up quick and small

        try:
            if exchange.method not in ("GET", "HEAD"):
                raise InvalidRequest("/metrics takes GET", code="method_not_allowed", status=405)
            metrics = await self.member.server_metrics() if self.member else gather(self.metrics)
        except CorralError as error:
            await exchange.fail(error)
            return
        # Reading is quick, and needs the event loop. Writing out a large fleet is slow, and must not stall streams.
        text = await asyncio.to_thread(render, metrics)
        await exchange.respond(200, text, [(b"content-type", b"text/plain; version=0.0.4; charset=utf-8")])


async def _call_litestar(app: Litestar, scope: Scope, receive: Receive, send: Send) -> None:
    if scope["query_string"].count(b"&") >= _MAX_QUERY_FIELDS:
        error = InvalidRequest(f"A query may have at most {_MAX_QUERY_FIELDS} parameters")
        await Exchange(scope, receive, send).fail(error)
        return
    # Litestar ignores repeated and trailing slashes when it routes.
    is_public_form = "/" + "/".join(filter(None, scope["path"].split("/"))) in _PUBLIC_FORMS
    size, is_complete = 0, False

    async def checked() -> Any:
        nonlocal size, is_complete
        message = await receive()
        if message["type"] == "http.request":
            size, is_complete = size + len(message.get("body", b"")), not message.get("more_body")
        elif not is_complete:
            # Litestar would treat the disconnect as a server error, and log a traceback.
            raise InvalidRequest("The body was cut short")
        if is_public_form and size > _MAX_PUBLIC_FORM_BYTES:
            message = f"The form is larger than {_MAX_PUBLIC_FORM_BYTES} bytes"
            raise InvalidRequest(message, code="body_too_large", status=413)
        return message

    try:
        await app(cast(Any, scope), receive if scope["method"] == "GET" else checked, send)
    finally:
        forget_parsed_inputs()


def _need(exchange: Exchange) -> Need:
    if exchange.path in health.PATHS:
        return "nothing"
    return "view" if exchange.method in ("GET", "HEAD") or exchange.path == PLAN_PATH else "change"
