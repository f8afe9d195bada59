"""The context that each view is given, and the results that it may return."""

import hashlib
import hmac
import re
import secrets
import ssl
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any
from urllib.parse import urlencode

import aiohttp

from corral.admin.inputs import AnyRequest, checked_id
from corral.domain.access import NOBODY, Access, Caller, Need, bearer, unauthorized
from corral.domain.errors import CorralError, InvalidRequest
from corral.engines.http import HttpPool
from corral.fleet.service import Fleet
from corral.store import sessions

RouterVerifier = aiohttp.Fingerprint | ssl.SSLContext

#: The event stream of a page with no live content, which only tells it that it is connected and signed in.
KEEPALIVE_URL = "/ui/pulse"
_TOKEN = re.compile(r"[\w-]{43}", re.ASCII)
_PAGE_SIZES = (50, 100, 250, 1000)


@dataclass(frozen=True)
class Site:
    """The services that all views share."""

    fleet: Fleet
    access: Access
    http: HttpPool
    #: This process's URL, if it runs a router.
    router_url: str | None
    #: If routers serve TLS, the ways to verify one, in the order to try them.
    router_verifiers: Callable[[], list[RouterVerifier]] | None
    #: Views deal in paths without it. Templates and responses put it before each URL that they write.
    root_path: str


@dataclass(frozen=True)
class Page:
    template: str
    values: dict[str, Any] = field(default_factory=dict)
    status: int = 200
    #: The URL of its live updates. None means the request's own URL, and an empty string means no updates.
    live: str | None = None


@dataclass(frozen=True)
class Redirect:
    url: str
    notice: str = ""


@dataclass(frozen=True)
class Paging:
    number: int
    size: int
    sizes = _PAGE_SIZES

    @property
    def offset(self) -> int:
        return (self.number - 1) * self.size

    def within(self, total: int) -> "Paging":
        """Clamped to the last page of a list with `total` items."""
        return Paging(min(self.number, max(total - 1, 0) // self.size + 1), self.size)


class PageContext:
    """One request to the UI: its caller, session and query."""

    def __init__(self, request: AnyRequest) -> None:
        self.request = request
        self.site: Site = request.app.state.site
        self.fleet = self.site.fleet
        self.query = {name: value.replace("\0", "").strip() for name, value in request.query_params.items()}
        self.caller: Caller = NOBODY
        self.is_authorized = False
        #: The key that the caller sent, or signed in with.
        self.secret: str | None = None
        # Browsers share cookies between a host's ports, where there may be another Corral.
        port = request.headers.get("host", "").rpartition(":")[2]
        self.cookie_name = f"corral_session_{port}" if port.isascii() and port.isdigit() else "corral_session"
        sent = request.cookies.get(self.cookie_name, "")
        #: The basis of the CSRF token. Signing in replaces it with one that also identifies the session.
        self.token = sent if _TOKEN.fullmatch(sent) else new_token()

    @property
    def csrf(self) -> str:
        return hashlib.sha256(f"csrf {self.token}".encode()).hexdigest()

    @property
    def path(self) -> str:
        return self.request.url.path

    @property
    def is_tls(self) -> bool:
        """Whether the browser's own connection is, which may end at a proxy."""
        headers = self.request.headers
        is_proxied = headers.get("x-forwarded-proto") == "https" or headers.get("origin", "").startswith("https:")
        return is_proxied or self.request.scope["scheme"] == "https"

    @property
    def base_url(self) -> str:
        """Corral's URL, as the browser sees it."""
        host = self.request.headers.get("host", "localhost")
        return f"{'https' if self.is_tls else 'http'}://{host}{self.site.root_path}"

    @property
    def paging(self) -> Paging:
        texts = (self.query.get(name, "") for name in ("page", "size"))
        number, size = (int(text) if text.isdecimal() and len(text) < 7 else 0 for text in texts)
        return Paging(max(number, 1), size if size in _PAGE_SIZES else _PAGE_SIZES[0])

    async def authorize(self, need: Need) -> None:
        access, self.is_authorized = self.site.access, False
        self.secret = bearer(self.request.headers)
        if need != "nothing" and access.admin_needs_key:
            if self.secret is None:
                self.secret = await self.fleet.database.read(sessions.secret_of, self.token)
            if self.secret and access.identify(self.secret) is None:
                raise unauthorized("The key is not valid")  # without the API's advice on headers
        # View access is checked first, so that a viewer's 403 page still has the menu.
        self.caller = access.admit(need if need == "nothing" else "view", self.secret, self.request.headers)
        if need != "nothing":
            self.is_authorized = True
            self.caller.require(need)

    async def identify(self) -> None:
        """For a page that anyone may see, and that has the menu for those who are signed in."""
        with suppress(CorralError):
            await self.authorize("view")

    def check_csrf(self, sent: str) -> None:
        # Another site cannot make a browser send a bearer key.
        has_bearer = bearer(self.request.headers) is not None
        if not has_bearer and not hmac.compare_digest(sent.encode(errors="replace"), self.csrf.encode()):
            message = "This form is out of date, or came from another site. Reload the page, and try again"
            raise InvalidRequest(message, code="bad_csrf_token", status=403)

    def id_of(self, kind: str) -> str:
        return checked_id(self.request.path_params["id"], kind)

    def link(self, **changes: object) -> str:
        """This page's URL, with some query parameters changed."""
        return url(self.path, **(self.query | changes))


def new_token() -> str:
    return secrets.token_urlsafe(32)


def url(path: str, /, **query: object) -> str:
    given = {name: value for name, value in query.items() if value}
    return f"{path}?{urlencode(given)}" if given else path
