"""CORS for inference and the REST API. It never allows credentials: a page sends a key, and no cookie."""

import re
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

from corral.admin.ui.app import serves as ui_serves
from corral.app.asgi import App
from corral.domain.access import ANY_ORIGIN
from corral.domain.errors import InvalidRequest
from corral.gateway.exchange import Exchange, Receive, Scope, Send

_PREFLIGHT_HEADERS = (
    (b"access-control-allow-methods", b"GET, HEAD, POST, PUT, PATCH, DELETE"),
    (b"access-control-max-age", b"600"),
    (b"vary", b"Origin, Access-Control-Request-Headers"),
)
_HEADER_NAMES = re.compile(rb"[\w!#$%&'*+.^`|~, \t-]+")


@dataclass(frozen=True)
class Cors:
    app: App
    origins: Collection[str]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if ui_serves(scope["path"]):
            # The UI's CSRF check relies on no other site being able to read its pages or to send it headers.
            await self.app(scope, receive, send)
            return
        headers: dict[bytes, bytes] = dict(scope["headers"])
        origin = headers.get(b"origin")
        allowed = self._allow_origin(origin)
        if scope["method"] == "OPTIONS" and origin is not None and b"access-control-request-method" in headers:
            if allowed:
                await send({"type": "http.response.start", "status": 204, "headers": _preflight(allowed, headers)})
                await send({"type": "http.response.body"})
            else:
                message = f"The Origin {origin.decode('latin-1')!r} is not in --cors-allowed-origins"
                await Exchange(scope, receive, send).fail(InvalidRequest(message, code="foreign_origin", status=403))
            return
        added = [(b"vary", b"Origin")]
        if allowed:
            added += [(b"access-control-allow-origin", allowed), (b"access-control-expose-headers", b"*")]

        async def send_with_headers(message: Any) -> None:
            if message["type"] == "http.response.start":
                # A worker's own CORS headers would contradict ours.
                kept = [one for one in message.get("headers", ()) if not one[0].startswith(b"access-control-")]
                message = {**message, "headers": kept + added}
            await send(message)

        await self.app(scope, receive, send_with_headers)

    def _allow_origin(self, origin: bytes | None) -> bytes | None:
        if ANY_ORIGIN in self.origins:
            return b"*"
        return origin if origin and origin.decode("latin-1") in self.origins else None


def _preflight(allowed: bytes, request_headers: dict[bytes, bytes]) -> list[tuple[bytes, bytes]]:
    headers = [(b"access-control-allow-origin", allowed), *_PREFLIGHT_HEADERS]
    # Echoed, since SDKs add headers with each release, and `*` would not cover Authorization.
    if _HEADER_NAMES.fullmatch(asked := request_headers.get(b"access-control-request-headers", b"")):
        headers.append((b"access-control-allow-headers", asked))
    if b"access-control-request-private-network" in request_headers:
        headers.append((b"access-control-allow-private-network", b"true"))
    return headers
