"""Keeping an open page current: it is rendered again and again, and sent when it differs."""

import asyncio
import time
from collections.abc import AsyncIterator, Awaitable, Callable

import msgspec
from litestar.response import Stream

from corral.admin.inputs import AnyRequest
from corral.admin.ui.responses import error_page
from corral.admin.ui.templating import render
from corral.admin.ui.visit import Page, Redirect, Visit
from corral.domain.access import Need
from corral.domain.errors import CorralError, NotFound

View = Callable[[Visit], Awaitable[Page | Redirect]]

_EVENT_STREAM = "text/event-stream"
_PAUSE_SECS = 0.5
_LONGEST_PAUSE_SECS = 3.0
# A page that is slow to render rests longer, since this process may be serving inference too.
_REST_FACTOR = 20


def is_wanted(request: AnyRequest) -> bool:
    return request.headers.get("accept") == _EVENT_STREAM


def stream(visit: Visit, need: Need, view: View) -> Stream:
    return event_stream(_updates(visit, need, view))


def event_stream(messages: AsyncIterator[bytes]) -> Stream:
    return Stream(messages, media_type=_EVENT_STREAM, headers={"Cache-Control": "no-store", "X-Accel-Buffering": "no"})


def event(**fields: object) -> bytes:
    return b"data: %b\n\n" % msgspec.json.encode(fields)


async def _updates(visit: Visit, need: Need, view: View) -> AsyncIterator[bytes]:
    sent = None
    while not visit.fleet.is_stopping:
        started = time.monotonic()
        try:
            await visit.admit(need)
            html = await _current(visit, view)
        except CorralError as error:
            if error.status in (401, 403):
                yield event(signed_out=True)
                return
            yield event(trouble=error.message)
        else:
            # An empty event shows that the page is still current.
            yield event() if html == sent else event(html=html)
            sent = html
        await asyncio.sleep(min(max(_PAUSE_SECS, (time.monotonic() - started) * _REST_FACTOR), _LONGEST_PAUSE_SECS))


async def _current(visit: Visit, view: View) -> str | None:
    try:
        page = await view(visit)
    except NotFound as error:
        page = error_page(error)
    return await asyncio.to_thread(render, visit, page, whole=False) if isinstance(page, Page) else None
