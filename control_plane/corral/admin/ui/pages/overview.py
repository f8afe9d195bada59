"""The first page: what is wrong, and how much is being served."""

from collections import Counter

from corral.admin.ui import attention, charts
from corral.admin.ui.routes import page
from corral.admin.ui.visit import Page, Redirect, Visit


@page("/")
async def overview(visit: Visit) -> Page:
    fleet = visit.fleet
    span = visit.query["range"] if visit.query.get("range") in charts.RANGES else next(iter(charts.RANGES))
    traffic = await fleet.traffic()
    snapshot = await fleet.with_circuits(traffic)
    context = {
        "snapshot": snapshot,
        "statuses": Counter(worker.status for worker in snapshot.workers.values()),
        "loads": {m.id: sum(traffic(w.id).in_flight for w in m.workers) for m in snapshot.models.values()},
        "concerns": await fleet.database.read(attention.find, snapshot, traffic, with_keys=visit.caller.may_change),
        "charts": await fleet.database.read(charts.read, charts.RANGES[span]),
        "span": span,
        "spans": charts.RANGES,
    }
    return Page("overview.html", context)


@page("/pulse")
async def pulse(visit: Visit) -> Redirect:
    return Redirect("/ui")


ROUTES = [overview, pulse]
