"""Live updates: an open page is rendered in a loop, and sent as a server-sent event whenever its HTML changes."""

import asyncio
import time
from collections.abc import AsyncIterator, Awaitable, Callable

import msgspec
from litestar.response import Stream

from corral.admin.inputs import AnyRequest
from corral.admin.ui.context import Page, PageContext, Redirect
from corral.admin.ui.forms import fingerprint
from corral.admin.ui.responses import error_page
from corral.admin.ui.templating import render
from corral.domain.access import Need
from corral.domain.errors import CorralError, NotFound

View = Callable[[PageContext], Awaitable[Page | Redirect]]

_EVENT_STREAM = "text/event-stream"
_PAUSE_SECS = 0.5
_MAX_PAUSE_SECS = 3.0
# The pause is this multiple of the render time, since the process may be serving inference too.
_PAUSE_FACTOR = 20


def is_requested(request: AnyRequest) -> bool:
    return request.headers.get("accept") == _EVENT_STREAM


def event_stream(messages: AsyncIterator[bytes]) -> Stream:
    return Stream(messages, media_type=_EVENT_STREAM, headers={"Cache-Control": "no-store", "X-Accel-Buffering": "no"})


def event(**fields: object) -> bytes:
    return b"data: %b\n\n" % msgspec.json.encode(fields)


async def updates(ctx: PageContext, need: Need, view: View) -> AsyncIterator[bytes]:
    """A window that polls gets one event, which says when to ask again."""
    version, is_poll = ctx.request.headers.get("x-page-version"), "x-poll" in ctx.request.headers
    while not ctx.fleet.is_stopping:
        started = time.monotonic()
        try:
            await ctx.authorize(need)
            html = await _current(ctx, view)
        except CorralError as error:
            if error.status in (401, 403):
                yield event(signed_out=True)
                return
            news: dict[str, object] = {"error": error.message}
        else:
            # An event with no news is a heartbeat.
            sent, version = version, fingerprint(html)
            news = {"csrf": ctx.csrf} | ({} if version == sent else {"html": html, "version": version})
        pause = min(max(_PAUSE_SECS, (time.monotonic() - started) * _PAUSE_FACTOR), _MAX_PAUSE_SECS)
        yield event(**news, pause=pause)
        if is_poll:
            return
        await asyncio.sleep(pause)


async def _current(ctx: PageContext, view: View) -> str | None:
    try:
        page = await view(ctx)
    except NotFound as error:
        page = error_page(error)
    return await asyncio.to_thread(render, ctx, page, full_page=False) if isinstance(page, Page) else None
