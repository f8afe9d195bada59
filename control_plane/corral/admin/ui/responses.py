"""Turning a view's result, or an error, into an HTTP response."""

import asyncio
from typing import Any
from urllib.parse import quote, unquote

from litestar import Request, Response
from litestar.datastructures import Cookie
from litestar.types import Scope

from corral.admin.app import as_corral_error
from corral.admin.inputs import AnyRequest
from corral.admin.ui.context import Page, PageContext, Redirect, url
from corral.admin.ui.forms import Form
from corral.admin.ui.templating import render
from corral.domain.errors import CorralError

_NOTICE_COOKIE = "corral_notice"
_MAX_NOTICE_CHARACTERS = 300
_NOTICE_SECS = 10
_TOO_LARGE = "That is too large. The limit is 5 MB for a fleet file, and 2 MB for other forms."
_SESSION_ENDED = "The session has expired, or someone signed out in another window"


async def respond(ctx: PageContext, result: Page | Redirect) -> Response[Any]:
    if isinstance(result, Page):
        return await asyncio.to_thread(_page_response, ctx, result)
    notice = _cookie(ctx, _NOTICE_COOKIE, quote(result.notice[:_MAX_NOTICE_CHARACTERS], safe=""), _NOTICE_SECS)
    cookies = [*_session_cookie(ctx), *([notice] if result.notice else [])]
    # fetch() cannot read a redirect's Location without following it.
    status = 204 if _is_from_script(ctx) else 303
    return Response(b"", status_code=status, headers={"Location": ctx.site.root_path + result.url}, cookies=cookies)


async def identify_caller(_exception: Exception, scope: Scope) -> None:
    """Runs before `error_response`, so that the page for an unknown address has the menu too."""
    request: AnyRequest = Request(scope)
    if "ctx" not in request.state:
        ctx = request.state.ctx = PageContext(request)
        await ctx.identify()


def error_response(request: AnyRequest, exception: Exception) -> Response[Any]:
    ctx, error = request.state.ctx, as_corral_error(request, exception)
    if _is_from_script(ctx):
        signed_out = f"You are signed out. {error.message if ctx.secret else _SESSION_ENDED}."
        error.message = {401: signed_out, 413: _TOO_LARGE}.get(error.status, error.message)
        # The script shows the message, and leaves the page and its forms as they are.
        return Response(error.body(), status_code=error.status, media_type="application/json")
    if error.status == 401:
        form = Form({"next": [ctx.link() if request.method == "GET" else "/ui"]})
        form.problem = error.message if ctx.secret else None
        return _page_response(ctx, Page("sign_in.html", {"form": form}, 401, live=""))
    # A 503 page keeps its live updates, so that it loads once the database is back.
    return _page_response(ctx, error_page(error, live=None if error.status == 503 else ""))


def error_page(error: CorralError, live: str | None = None) -> Page:
    message = "There is no such page." if error.code == "unknown_url" else error.message
    return Page("error.html", {"status": error.status, "message": message}, error.status, live)


def _page_response(ctx: PageContext, page: Page) -> Response[Any]:
    own = url(ctx.path, **ctx.query) if ctx.request.method == "GET" else ""
    notice = unquote(ctx.request.cookies.get(_NOTICE_COOKIE, ""))
    html = render(ctx, page, full_page=True, live=own if page.live is None else page.live, notice=notice)
    cookies = [*_session_cookie(ctx), *([_cookie(ctx, _NOTICE_COOKIE, "", 0)] if notice else [])]
    headers = {"Cache-Control": "no-store"} | ({"WWW-Authenticate": "Bearer"} if page.status == 401 else {})
    # A form with validation errors is a normal result for the script. With a 4xx, the browser would log an error.
    status = 200 if _is_from_script(ctx) else page.status
    return Response(html, status_code=status, media_type="text/html", headers=headers, cookies=cookies)


def _is_from_script(ctx: PageContext) -> bool:
    return ctx.request.headers.get("x-requested-with") == "fetch"


def _session_cookie(ctx: PageContext) -> list[Cookie]:
    is_known = ctx.request.cookies.get(ctx.cookie_name) == ctx.token
    return [] if is_known else [_cookie(ctx, ctx.cookie_name, ctx.token)]


def _cookie(ctx: PageContext, name: str, value: str, max_age: int | None = None) -> Cookie:
    path = f"{ctx.site.root_path}/ui"
    return Cookie(name, path, value, max_age=max_age, secure=ctx.is_tls, httponly=True, samesite="lax")
