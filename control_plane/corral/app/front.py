"""The ASGI entry point: checks access, then hands over to the gateway, the REST API or the UI."""

from dataclasses import dataclass
from typing import Any, cast

from litestar import Litestar

from corral.admin import health
from corral.admin.ui.app import serves as ui_serves
from corral.domain.access import Access, Need, bearer
from corral.domain.errors import CorralError, NotFound
from corral.gateway.app import Gateway
from corral.gateway.exchange import Exchange, Receive, Scope, Send


@dataclass(frozen=True)
class Front:
    access: Access
    gateway: Gateway | None
    admin: Litestar
    ui: Litestar | None

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if self.ui and ui_serves(scope["path"]):
            # It checks access itself, since it has sessions, and answers a refusal with a page.
            await self.ui(cast(Any, scope), receive, send)
            return
        exchange = Exchange(scope, receive, send)
        need = _need(exchange)
        try:
            caller = self.access.admit(need, bearer(exchange.headers), exchange.headers)
        except CorralError as refusal:
            await exchange.fail(refusal)
            return
        if need == "infer" and self.gateway:
            await self.gateway.handle(exchange, caller)
        elif need == "infer":
            await exchange.fail(NotFound("This process runs no router; see its --only", code="unknown_url"))
        else:
            scope["state"] = {"caller": caller}
            await self.admin(cast(Any, scope), receive, send)


def _need(exchange: Exchange) -> Need:
    if Gateway.serves(exchange.path):
        return "infer"
    if exchange.path in health.PATHS:
        return "nothing"
    return "view" if exchange.method in ("GET", "HEAD") else "change"
