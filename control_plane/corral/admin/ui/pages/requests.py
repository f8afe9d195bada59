"""Recent failed and slow requests, and where one's time went."""

from contextlib import suppress
from datetime import datetime

from corral.admin.requests import read_status
from corral.admin.ui.context import Page, PageContext, Redirect
from corral.admin.ui.routes import page
from corral.domain.errors import NotFound
from corral.domain.request_phases import phases
from corral.store import request_records

_STATUSES = {
    "failed": "Failed",
    "slow": "Slow or retried",
    "5xx": "5xx: server errors",
    "4xx": "4xx: refused or left",
    "429": "429: at a limit",
    "499": "499: client left",
}


@page("/requests")
async def listing(ctx: PageContext) -> Page:
    paging, query, database = ctx.paging, ctx.query, ctx.fleet.database
    status = query.get("status", "")
    found, total = await database.read(
        request_records.page,
        limit=paging.size,
        offset=paging.offset,
        key=query.get("key"),
        model=query.get("model"),
        status=read_status(status),
    )
    values = {
        "records": found,
        "total": total,
        "paging": paging,
        "names": await database.read(request_records.names),
        "statuses": _STATUSES | ({status: status} if status and status not in _STATUSES else {}),
    }
    return Page("requests.html", values)


@page("/request")
async def show(ctx: PageContext) -> Page | Redirect:
    """The id is in the query, since a client's own id may have slashes and dots."""
    if not (request_id := ctx.query.get("id", "").strip("\"'")):
        return Redirect("/ui/requests")
    at = None
    with suppress(ValueError):
        at = datetime.fromisoformat(ctx.query.get("at", ""))
    try:
        record = await ctx.fleet.database.read(request_records.require, request_id, at)
    except NotFound:
        return Page("request_missing.html", {"request_id": request_id}, 404)
    snapshot = await ctx.fleet.feed.current()
    tried = {address for one in record.tries for address in (one.worker, *one.workers)}
    values = {
        "record": record,
        "phases": phases(record),
        "worker_ids": {worker.spec.url: worker.id for worker in snapshot.workers.values() if worker.spec.url in tried},
        "is_served": record.model in snapshot.models,
    }
    return Page("request.html", values)
