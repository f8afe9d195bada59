"""Draining or resuming the workers that were selected in the table."""

from corral.admin.ui.context import KEEPALIVE_URL, Page, PageContext, Redirect
from corral.admin.ui.fleet_view import FleetView, WorkerRow
from corral.admin.ui.forms import Form
from corral.admin.ui.pages import workers
from corral.admin.ui.pages.drain import DRAIN_FIELDS
from corral.admin.ui.routes import action
from corral.domain import harm
from corral.domain.errors import InvalidRequest
from corral.domain.specs import Maintenance
from corral.fleet import maintenance
from corral.fleet.maintenance import is_held_by_name


@action("/workers/bulk")
async def bulk(ctx: PageContext, form: Form) -> Page | Redirect:
    """A resume starts at once. A drain first shows a page of options, which posts here again with `reviewed` set."""
    fleet, is_drain = ctx.fleet, form["verb"] == "drain"
    view = await FleetView.read(fleet)
    rows = _selected(view, form)
    # `worker_ids` resumes even a worker that was drained individually with a reason. A table selection must not.
    held = {} if is_drain else {row.worker.id: row.worker.spec.url for row in rows if is_held_by_name(row.worker)}
    urls = ", ".join([*held.values()][:10])
    notice = f"Skipped, as they were drained individually with a reason. Resume each on its own page: {urls}"
    if not (rows := [row for row in rows if row.worker.id not in held]):
        raise InvalidRequest(notice)
    required = {"action": "drain" if is_drain else "resume", "worker_ids": [row.worker.id for row in rows]}
    wanted = form.convert(required, form.filled(*DRAIN_FIELDS, "max_unavailable"), Maintenance)
    warning = harm.maintenance_warning(view.snapshot, wanted)
    if form["reviewed"]:
        form.confirm(warning)
    if form.is_valid and (form["reviewed"] or not is_drain):
        with form.capture():
            job, _ = await fleet.run(maintenance.start, view.snapshot, wanted, ctx.caller.name)
            return Redirect(f"/ui/jobs/{job.id}", notice if held else "")
    if not is_drain:
        raise InvalidRequest(form.problem or "A resume takes no options")
    values = {"rows": rows, "form": form, "warning": warning, "default_secs": fleet.drain_timeout_secs}
    return Page("bulk.html", values, form.status, live=KEEPALIVE_URL)


def _selected(view: FleetView, form: Form) -> list[WorkerRow]:
    ids = set(" ".join(form.values.get("ids", ())).split())
    if form["all"]:  # sent only by a browser with no scripts
        ids = {row.worker.id for row in workers.matching(view.rows.values(), form.filled(*workers.FILTERS))}
    if not (rows := [row for row in view.rows.values() if row.worker.id in ids]):
        raise InvalidRequest("Select some workers first")
    return rows
