"""Draining or resuming the workers that were selected in the table."""

from corral.admin.ui.forms import Form
from corral.admin.ui.pages import workers
from corral.admin.ui.pages.draining import DRAIN_FIELDS, ask_to_confirm
from corral.admin.ui.routes import action
from corral.admin.ui.visit import PULSE, Page, Redirect, Visit
from corral.domain.errors import InvalidRequest
from corral.domain.specs import Maintenance
from corral.fleet import maintenance
from corral.fleet.drain_owners import is_held_by_name


@action("/workers/bulk")
async def bulk(visit: Visit, form: Form) -> Page | Redirect:
    """The table's form leads to a page of options, whose own form is `reviewed`."""
    fleet, is_drain = visit.fleet, form["verb"] == "drain"
    rows = await workers.all_rows(fleet)
    if form["all"]:
        rows = workers.matching(rows, form.filled(*workers.FILTERS))
    else:
        ticked = set(" ".join(form.values.get("ids", ())).split())
        rows = [row for row in rows if row.worker.id in ticked]
    if not rows:
        raise InvalidRequest("Select some workers first")
    # Ticking a whole table is not naming a worker, as `worker_ids` would be.
    held = {} if is_drain else {row.worker.id: row.worker.spec.url for row in rows if is_held_by_name(row.worker)}
    left_alone = f"Drained separately with a reason, so resume each on its own page: {', '.join([*held.values()][:10])}"
    if not (rows := [row for row in rows if row.worker.id not in held]):
        raise InvalidRequest(left_alone)
    required = {"action": "drain" if is_drain else "resume", "worker_ids": [row.worker.id for row in rows]}
    wanted = form.convert(required, form.filled(*DRAIN_FIELDS, "max_unavailable"), Maintenance)
    snapshot = await fleet.with_circuits()
    warning = snapshot.maintenance_warning(wanted)
    if form["reviewed"] and warning:
        ask_to_confirm(form)
    if form.is_sound and (form["reviewed"] or not is_drain):
        with form.catching():
            job, _ = await fleet.run(maintenance.start, snapshot, wanted, visit.caller.name)
            return Redirect(f"/ui/jobs/{job.id}", left_alone) if held else Redirect(f"/ui/jobs/{job.id}")
    if not is_drain:
        raise InvalidRequest(form.problem or "A resume takes no options")
    context = {"rows": rows, "form": form, "warning": warning, "default_secs": fleet.drain_timeout_secs}
    return Page("bulk.html", context, form.status, live=PULSE)


ROUTES = [bulk]
