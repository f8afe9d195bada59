"""One request to the UI: who makes it, and what a view may answer."""

import hashlib
import hmac
import re
import secrets
from dataclasses import dataclass, field
from typing import Any
from urllib.parse import urlencode

from corral.admin.inputs import AnyRequest, checked_id
from corral.domain.access import NOBODY, Access, Caller, Need, bearer
from corral.domain.errors import InvalidRequest
from corral.engines.http import HttpPool
from corral.fleet.service import Fleet
from corral.store import sessions

#: What a page follows if it has nothing to update, to know that it is still connected and signed in.
PULSE = "/ui/pulse"
_TOKEN = re.compile(r"[\w-]{43}", re.ASCII)


@dataclass(frozen=True)
class Site:
    fleet: Fleet
    access: Access
    http: HttpPool
    #: This process's URL, if it runs a router.
    router_url: str | None


@dataclass(frozen=True)
class Page:
    template: str
    context: dict[str, Any] = field(default_factory=dict)
    status: int = 200
    #: The URL that keeps it current, where that is not the request's own.
    live: str | None = None


@dataclass(frozen=True)
class Redirect:
    url: str
    notice: str = ""


class Visit:
    def __init__(self, request: AnyRequest) -> None:
        self.request = request
        self.site: Site = request.app.state.site
        self.fleet = self.site.fleet
        self.query = {name: value.replace("\0", "").strip() for name, value in request.query_params.items()}
        self.caller: Caller = NOBODY
        self.is_admitted = False
        #: The key that the caller sent, or signed in with.
        self.secret: str | None = None
        # Browsers share cookies between a host's ports, where there may be another Corral.
        port = request.headers.get("host", "").rpartition(":")[2]
        self.cookie_name = f"corral_session_{port}" if port.isascii() and port.isdigit() else "corral_session"
        sent = request.cookies.get(self.cookie_name, "")
        #: Every browser has one, for its forms. Signing in makes a new one, which names the session.
        self.token = sent if _TOKEN.fullmatch(sent) else new_token()

    @property
    def csrf(self) -> str:
        return hashlib.sha256(f"csrf {self.token}".encode()).hexdigest()

    @property
    def path(self) -> str:
        return self.request.url.path

    async def admit(self, need: Need) -> None:
        self.is_admitted = False
        self.secret = bearer(self.request.headers)
        if self.secret is None and need != "nothing" and self.site.access.admin_needs_key:
            self.secret = await self.fleet.database.read(sessions.secret_of, self.token)
        # To view first, so that one who may not do more is told so on a page with its menu.
        self.caller = self.site.access.admit(need if need == "nothing" else "view", self.secret, self.request.headers)
        if need != "nothing":
            self.is_admitted = True
            self.caller.require(need)

    def check_csrf(self, sent: str) -> None:
        # Another site cannot make a browser send a bearer key.
        if bearer(self.request.headers) is None and not hmac.compare_digest(
            sent.encode(errors="replace"), self.csrf.encode()
        ):
            message = "This form is out of date, or came from another site. Reload the page, and try again"
            raise InvalidRequest(message, code="bad_csrf_token", status=403)

    def id_of(self, kind: str) -> str:
        return checked_id(self.request.path_params["id"], kind)

    def link(self, **changes: object) -> str:
        """This page, with other query parameters."""
        return url(self.path, **(self.query | changes))


def new_token() -> str:
    return secrets.token_urlsafe(32)


def url(path: str, /, **query: object) -> str:
    given = {name: value for name, value in query.items() if value}
    return f"{path}?{urlencode(given)}" if given else path
