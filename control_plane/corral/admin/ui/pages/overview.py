"""The overview: alerts, traffic charts and model readiness."""

from collections import Counter

from corral.admin.ui import alerts, charts
from corral.admin.ui.context import Page, PageContext, Redirect
from corral.admin.ui.fleet_view import FleetView
from corral.admin.ui.routes import page
from corral.store import queues


@page("/")
async def overview(ctx: PageContext) -> Page:
    fleet = ctx.fleet
    span = ctx.query["range"] if ctx.query.get("range") in charts.RANGES else next(iter(charts.RANGES))
    view = await FleetView.read(fleet)
    depths = await fleet.database.read(queues.totals)
    values = {
        "view": view,
        "states": Counter(row.state for row in view.rows.values()),
        "alerts": await fleet.database.read(alerts.find, view, with_keys=ctx.caller.may_change),
        "charts": await fleet.database.read(charts.read, charts.RANGES[span]),
        "queues": {model: depth for model, depth in sorted(depths.items()) if depth.waiting},
        "span": span,
        "spans": charts.RANGES,
    }
    return Page("overview.html", values)


@page("/pulse")
async def keepalive(ctx: PageContext) -> Redirect:
    """Serves KEEPALIVE_URL. As an event stream, a redirect sends only heartbeats."""
    return Redirect("/ui")
