"""The UI's Litestar application. It is separate from the REST API's, so that the API never accepts a session cookie."""

import asyncio

from litestar import Litestar, Router, get
from litestar.datastructures import CacheControlHeader, MutableScopeHeaders, State
from litestar.response import Redirect
from litestar.static_files import create_static_files_router
from litestar.types import Message, Scope

from corral.admin.ui.context import Site
from corral.admin.ui.pages import ROUTES
from corral.admin.ui.responses import error_response, identify_caller
from corral.admin.ui.templating import WEB

_MAX_BODY_BYTES = 2 << 20
_STATIC_CACHE_SECS = 60
_BUILD_AFTER_SECS = 10
_HEADERS = {
    "content-security-policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; "
        "form-action 'self'; base-uri 'none'; frame-ancestors 'none'"
    ),
    "x-content-type-options": "nosniff",
    "referrer-policy": "same-origin",
}


def serves(path: str) -> bool:
    return path in ("/", "/ui") or path.startswith("/ui/")


class LazyUi:
    """Built for the first page or a while after the start, since it would be a quarter of the start's work."""

    def __init__(self, site: Site) -> None:
        self._site = site
        self._building: asyncio.Task[Litestar] | None = None
        asyncio.get_running_loop().call_later(_BUILD_AFTER_SECS, self._build)

    async def get(self) -> Litestar:
        return await asyncio.shield(self._build())

    def _build(self) -> asyncio.Task[Litestar]:
        # In a thread, so that streams go on meanwhile.
        self._building = self._building or asyncio.create_task(asyncio.to_thread(_create_ui, self._site))
        return self._building


def _create_ui(site: Site) -> Litestar:
    # Long enough to spare each page some twenty requests, and short enough for an upgrade.
    caching = CacheControlHeader(private=True, max_age=_STATIC_CACHE_SECS)
    static = create_static_files_router("/static", directories=[WEB / "static"], cache_control=caching)
    return Litestar(
        route_handlers=[_home, Router("/ui", route_handlers=[*ROUTES, static])],
        state=State({"site": site}),
        before_send=[_add_headers],
        after_exception=[identify_caller],
        exception_handlers={Exception: error_response},
        request_max_body_size=_MAX_BODY_BYTES,
        logging_config=None,
        openapi_config=None,
    )


@get("/")
async def _home(state: State) -> Redirect:
    return Redirect(f"{state.site.root_path}/ui")


async def _add_headers(message: Message, _scope: Scope) -> None:
    if message["type"] == "http.response.start":
        headers = MutableScopeHeaders.from_message(message)
        headers.update(_HEADERS)
        headers.setdefault("cache-control", "no-cache")
