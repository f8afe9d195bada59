"""Each route's declared weights beside its live shares."""

from corral.admin.routes import SHARE_SECS, route_views
from corral.admin.ui.context import Page, PageContext
from corral.admin.ui.fleet_view import FleetView
from corral.admin.ui.routes import page


@page("/routes")
async def listing(ctx: PageContext) -> Page:
    view = await FleetView.read(ctx.fleet)
    routes = await ctx.fleet.database.read(route_views, view.snapshot)
    return Page("routes.html", {"routes": routes, "view": view, "minutes": SHARE_SECS // 60})
