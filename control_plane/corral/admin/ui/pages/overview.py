"""The overview: alerts, traffic charts and model readiness."""

from collections import Counter

from corral.admin.ui import alerts, charts
from corral.admin.ui.context import Page, PageContext, Redirect
from corral.admin.ui.routes import page


@page("/")
async def overview(ctx: PageContext) -> Page:
    fleet = ctx.fleet
    span = ctx.query["range"] if ctx.query.get("range") in charts.RANGES else next(iter(charts.RANGES))
    traffic = await fleet.traffic()
    snapshot = await fleet.with_circuits(traffic)
    values = {
        "snapshot": snapshot,
        "statuses": Counter(worker.status for worker in snapshot.workers.values()),
        "loads": {m.id: sum(traffic(w.id).in_flight for w in m.workers) for m in snapshot.models.values()},
        "alerts": await fleet.database.read(alerts.find, snapshot, traffic, with_keys=ctx.caller.may_change),
        "charts": await fleet.database.read(charts.read, charts.RANGES[span]),
        "span": span,
        "spans": charts.RANGES,
    }
    return Page("overview.html", values)


@page("/pulse")
async def keepalive(ctx: PageContext) -> Redirect:
    """Serves KEEPALIVE_URL. As an event stream, a redirect sends only heartbeats."""
    return Redirect("/ui")
