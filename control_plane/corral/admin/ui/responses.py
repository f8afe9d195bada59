"""From a view's answer to an HTTP response."""

import asyncio
from typing import Any
from urllib.parse import quote, unquote

from litestar import Response
from litestar.datastructures import Cookie

from corral.admin.app import as_corral_error
from corral.admin.inputs import AnyRequest
from corral.admin.ui.forms import Form
from corral.admin.ui.templating import render
from corral.admin.ui.visit import Page, Redirect, Visit, url
from corral.domain.errors import CorralError

_NOTICE_COOKIE = "corral_notice"
_LONGEST_NOTICE = 300
_NOTICE_SECS = 10
_FOR_PEOPLE = {
    401: "You are signed out. Copy what you have typed, and reload the page to sign in.",
    413: "That is too large. A fleet file may have 5 MB, and other forms 2 MB.",
}


async def respond(visit: Visit, answer: Page | Redirect) -> Response[Any]:
    if isinstance(answer, Page):
        return await asyncio.to_thread(_page_response, visit, answer)
    notice = _cookie(visit, _NOTICE_COOKIE, quote(answer.notice[:_LONGEST_NOTICE], safe=""), _NOTICE_SECS)
    cookies = [*_session_cookie(visit), *([notice] if answer.notice else [])]
    # A script cannot read a redirect's address without following it.
    status = 204 if _is_from_script(visit) else 303
    return Response(b"", status_code=status, headers={"Location": answer.url}, cookies=cookies)


def error_response(request: AnyRequest, exception: Exception) -> Response[Any]:
    visit, error = request.state.get("visit") or Visit(request), as_corral_error(request, exception)
    if _is_from_script(visit):
        error.message = _FOR_PEOPLE.get(error.status, error.message)
        # It shows the message, and leaves the page and its forms as they are.
        return Response(error.body(), status_code=error.status, media_type="application/json")
    if error.status == 401:
        form = Form({"next": [visit.link() if request.method == "GET" else "/ui"]})
        form.problem = error.message.partition(": send ")[0] if visit.secret else None
        return _page_response(visit, Page("sign_in.html", {"form": form}, 401, live=""))
    # A page that the database kept from loading comes by itself once that is back.
    return _page_response(visit, error_page(error, live=None if error.status == 503 else ""))


def error_page(error: CorralError, live: str | None = None) -> Page:
    message = "There is no such page." if error.code == "unknown_url" else error.message
    return Page("error.html", {"status": error.status, "message": message}, error.status, live)


def _page_response(visit: Visit, page: Page) -> Response[Any]:
    own = url(visit.path, **visit.query) if visit.request.method == "GET" else ""
    notice = unquote(visit.request.cookies.get(_NOTICE_COOKIE, ""))
    html = render(visit, page, whole=True, live=own if page.live is None else page.live, notice=notice)
    cookies = [*_session_cookie(visit), *([_cookie(visit, _NOTICE_COOKIE, "", 0)] if notice else [])]
    headers = {"Cache-Control": "no-store"} | ({"WWW-Authenticate": "Bearer"} if page.status == 401 else {})
    # A form that comes back with its errors is what the script asked for, and no failure to log.
    status = 200 if _is_from_script(visit) else page.status
    return Response(html, status_code=status, media_type="text/html", headers=headers, cookies=cookies)


def _is_from_script(visit: Visit) -> bool:
    return visit.request.headers.get("x-requested-with") == "fetch"


def _session_cookie(visit: Visit) -> list[Cookie]:
    is_known = visit.request.cookies.get(visit.cookie_name) == visit.token
    return [] if is_known else [_cookie(visit, visit.cookie_name, visit.token)]


def _cookie(visit: Visit, name: str, value: str, max_age: int | None = None) -> Cookie:
    headers = visit.request.headers
    is_tls = headers.get("x-forwarded-proto") == "https" or headers.get("origin", "").startswith("https:")
    return Cookie(name, "/ui", value, max_age=max_age, secure=is_tls, httponly=True, samesite="lax")
