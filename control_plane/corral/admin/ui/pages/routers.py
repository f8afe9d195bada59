"""The routers, and dismissing a dead one."""

from corral.admin.ui.context import Page, PageContext, Redirect
from corral.admin.ui.forms import Form
from corral.admin.ui.routes import action, page
from corral.fleet import processes
from corral.store import events, routers

_LOST_ROWS = 10


@page("/routers")
async def listing(ctx: PageContext) -> Page:
    leases = await ctx.fleet.read(routers.leases)
    values = {
        "routers": leases,
        "revision": ctx.fleet.feed.snapshot.revision,
        "lease_secs": routers.LEASE_SECS,
        "lost": (await ctx.fleet.database.read(events.page, kind="router.lost", limit=_LOST_ROWS))[0],
    }
    return Page("routers.html", values)


@action("/routers/{id:str}/dismiss")
async def dismiss(ctx: PageContext, _form: Form) -> Redirect:
    lease = await ctx.fleet.run(processes.dismiss, ctx.id_of("router"), ctx.caller.name)
    return Redirect("/ui/routers", f"The router at {lease.address} was dismissed.")
