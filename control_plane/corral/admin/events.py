"""/events"""

from collections.abc import AsyncIterator
from typing import Annotated

import msgspec
from litestar import Router, get
from litestar.di import NamedDependency
from litestar.params import FromQuery, HeaderParameter, QueryParameter
from litestar.response import Stream

from corral.admin.inputs import AnyRequest, checked_id
from corral.admin.views import Limit, Offset
from corral.domain.access import Access, bearer
from corral.domain.errors import InvalidRequest
from corral.domain.events import EventInfo
from corral.fleet.service import Fleet
from corral.store import events

_EVENT_STREAM = "text/event-stream"
# Without the second, nginx holds the events back.
_STREAM_HEADERS = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}


class EventList(msgspec.Struct):
    events: list[EventInfo]
    total: int


@get("/", operation_id="list_events")
async def list_events(
    fleet: NamedDependency[Fleet],
    kind: Annotated[str | None, QueryParameter(pattern=r"^[a-z_.]*$")] = None,
    worker_id: FromQuery[str | None] = None,
    actor: Annotated[str | None, QueryParameter(pattern=r"^[^\x00]*$")] = None,
    limit: Limit = 100,
    offset: Offset = 0,
) -> EventList:
    """The audit log, newest first."""
    found, total = await fleet.read(
        events.page,
        limit=limit,
        offset=offset,
        kind=kind,
        actor=actor,
        worker_id=worker_id and checked_id(worker_id, "worker"),
    )
    return EventList([event.info for event in found], total)


@get("/stream", operation_id="stream_events", media_type=_EVENT_STREAM)
async def stream_events(
    fleet: NamedDependency[Fleet],
    access: NamedDependency[Access],
    request: AnyRequest,
    after: Annotated[int | None, QueryParameter(ge=0, le=2**62)] = None,
    last_event_id: Annotated[int | None, HeaderParameter(name="Last-Event-ID", ge=0, le=2**62)] = None,
) -> Stream:
    """The audit log as server-sent events: those after the given id, or else those from now on."""
    start = after if last_event_id is None else last_event_id
    if start is None:
        start = await fleet.database.read(events.last_id)

    async def messages() -> AsyncIterator[bytes]:
        async for batch in fleet.follow_events(start):
            try:
                access.admit("view", bearer(request.headers), request.headers)
            except InvalidRequest:
                return  # the key has been revoked, or has expired
            framed = (b"id: %d\ndata: %b\n\n" % (e.id, msgspec.json.encode(e.info)) for e in batch)
            # A comment keeps proxies from closing a quiet stream.
            yield b"".join(framed) or b":\n\n"

    return Stream(messages(), media_type=_EVENT_STREAM, headers=_STREAM_HEADERS)


routes = Router("/events", tags=["events"], route_handlers=[list_events, stream_events])
