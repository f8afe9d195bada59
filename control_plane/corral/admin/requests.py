"""/requests and /queues"""

import re
from typing import Annotated, cast

from litestar import Router, get
from litestar.di import NamedDependency
from litestar.params import FromPath, QueryParameter
from msgspec import Struct

from corral.admin.usage import Text
from corral.admin.views import Limit, Offset
from corral.domain.errors import InvalidRequest
from corral.domain.request_records import RequestRecord
from corral.domain.routers import QueueDepth
from corral.domain.words import quote
from corral.fleet.service import Fleet
from corral.store import queues, request_records
from corral.store.request_records import StatusFilter

_STATUSES = "a status such as 502, or 4xx, 5xx, failed or slow"
_MAX_ID_CHARACTERS = 200


class RequestList(Struct):
    requests: list[RequestRecord]
    total: int


class QueueInfo(QueueDepth, frozen=True, kw_only=True, omit_defaults=False):
    model: str


class QueueList(Struct):
    queues: list[QueueInfo]


@get("/requests", operation_id="list_requests")
async def list_requests(
    fleet: NamedDependency[Fleet],
    key: Text = None,
    model: Text = None,
    status: Annotated[str | None, QueryParameter(description=f"{_STATUSES.capitalize()}.")] = None,
    limit: Limit = 100,
    offset: Offset = 0,
) -> RequestList:
    """Recent requests that failed, were retried or were slow, newest first. `key` is a key's name."""
    found, total = await fleet.database.read(
        request_records.page, limit=limit, offset=offset, key=key, model=model, status=read_status(status)
    )
    return RequestList(found, total)


@get("/requests/{request_id:path}", operation_id="get_request")
async def get_request(fleet: NamedDependency[Fleet], request_id: FromPath[str]) -> RequestRecord:
    """One of them, by its X-Request-Id."""
    # Litestar gives a path parameter one leading slash.
    return await fleet.database.read(request_records.require, quote(request_id[1:], (), _MAX_ID_CHARACTERS))


@get("/queues", operation_id="list_queues")
async def list_queues(fleet: NamedDependency[Fleet]) -> QueueList:
    """For each model that has requests, how many run and how many wait, on all routers."""
    totals = await fleet.database.read(queues.totals)
    found = ((model, one) for model, one in sorted(totals.items()) if one.running or one.waiting)
    return QueueList(
        [QueueInfo(one.running, one.interactive, one.standard, one.batch, model=model) for model, one in found]
    )


def read_status(text: str | None) -> StatusFilter | None:
    if not (text := (text or "").strip().lower()):
        return None
    if not re.fullmatch("[1-5][0-9][0-9]|[45]xx|failed|slow", text):
        raise InvalidRequest(f"Bad status: give {_STATUSES}", code="invalid_value", param="status")
    return int(text) if text.isdecimal() else cast(StatusFilter, text)


routes = Router("/", tags=["requests"], route_handlers=[list_requests, get_request, list_queues])
