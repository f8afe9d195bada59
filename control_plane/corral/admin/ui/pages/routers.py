"""The routers, and dismissing a dead one."""

from corral.admin.ui.forms import Form
from corral.admin.ui.routes import action, page
from corral.admin.ui.visit import Page, Redirect, Visit
from corral.fleet import processes
from corral.store import routers


@page("/routers")
async def listing(visit: Visit) -> Page:
    leases = await visit.fleet.read(routers.leases)
    context = {"routers": leases, "revision": visit.fleet.feed.snapshot.revision, "lease_secs": routers.LEASE_SECS}
    return Page("routers.html", context)


@action("/routers/{id:str}/dismiss")
async def dismiss(visit: Visit, _form: Form) -> Redirect:
    lease = await visit.fleet.run(processes.dismiss, visit.id_of("router"), visit.caller.name)
    return Redirect("/ui/routers", f"The router at {lease.address} was dismissed.")


ROUTES = [listing, dismiss]
