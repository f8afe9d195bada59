"""The audit log."""

from corral.admin.inputs import checked_id
from corral.admin.ui.paging import Paging
from corral.admin.ui.routes import page
from corral.admin.ui.visit import Page, Visit
from corral.store import events


@page("/events")
async def listing(visit: Visit) -> Page:
    paging, query = Paging.read(visit.query), visit.query
    found, total = await visit.fleet.database.read(
        events.page,
        limit=paging.size,
        offset=paging.offset,
        actor=query.get("actor") or None,
        worker_id=checked_id(query["worker"], "worker") if query.get("worker") else None,
        text=query.get("q", ""),
    )
    return Page("events.html", {"events": found, "total": total, "paging": paging})


ROUTES = [listing]
