"""The ASGI entry point: checks access, then hands over to the gateway or to Litestar."""

from dataclasses import dataclass
from typing import Any, cast

from litestar import Litestar

from corral.admin import health
from corral.app.access import Access, Area
from corral.domain.errors import CorralError, NotFound
from corral.gateway.app import Gateway
from corral.gateway.exchange import Exchange, Receive, Scope, Send


@dataclass(frozen=True)
class Front:
    access: Access
    gateway: Gateway | None
    admin: Litestar

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        exchange = Exchange(scope, receive, send)
        area = _area(exchange.path)
        try:
            actor = self.access.admit(area, exchange.headers)
        except CorralError as refusal:
            await exchange.fail(refusal)
            return
        if area == "inference" and self.gateway:
            await self.gateway.handle(exchange)
        elif area == "inference":
            await exchange.fail(NotFound("This process runs no router; see its --only", code="unknown_url"))
        else:
            scope["state"] = {"actor": actor}
            await self.admin(cast(Any, scope), receive, send)


def _area(path: str) -> Area:
    if Gateway.serves(path):
        return "inference"
    return "health" if path in health.PATHS else "admin"
