"""Serving under a path prefix, whether or not the proxy strips it."""

from dataclasses import dataclass

from corral.app.asgi import App
from corral.gateway.exchange import Receive, Scope, Send


@dataclass(frozen=True)
class StripRootPath:
    """Within Corral no path has the prefix. It is added again where a URL is written for a client."""

    app: App
    root_path: str

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        # ASGI's own `root_path` stays unset: Litestar would cut a path wherever that text occurs in it.
        if f"{scope['path']}/".startswith(f"{self.root_path}/"):
            # In place, since the connection and the gateway talk through this scope.
            scope["path"] = scope["path"].removeprefix(self.root_path) or "/"
            scope["raw_path"] = scope["raw_path"].removeprefix(self.root_path.encode()) or b"/"
        await self.app(scope, receive, send)
