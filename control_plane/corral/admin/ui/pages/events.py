"""The audit log."""

from corral.admin.inputs import checked_id
from corral.admin.ui.context import Page, PageContext
from corral.admin.ui.routes import page
from corral.store import events


@page("/events")
async def listing(ctx: PageContext) -> Page:
    paging, query = ctx.paging, ctx.query
    found, total = await ctx.fleet.database.read(
        events.page,
        limit=paging.size,
        offset=paging.offset,
        actor_part=query.get("actor", ""),
        worker_id=checked_id(query["worker"], "worker") if query.get("worker") else None,
        text=query.get("q", ""),
    )
    return Page("events.html", {"events": found, "total": total, "paging": paging})
