"""Draining, removing and resuming one worker."""

from corral.admin.ui.context import Page, PageContext, Redirect
from corral.admin.ui.fleet_view import FleetView
from corral.admin.ui.forms import Form
from corral.admin.ui.pages.worker import removed_page
from corral.admin.ui.routes import action, page
from corral.admin.worker_views import open_requests
from corral.domain import harm
from corral.domain.decoding import convert
from corral.domain.specs import DrainOptions
from corral.domain.workers import Worker
from corral.fleet import commands
from corral.store import routers
from corral.store.database import Transaction

DRAIN_FIELDS = ("reason", "timeout_secs", "force")


@page("/workers/{id:str}/drain")
async def show(ctx: PageContext) -> Page:
    return await _page(ctx, Form.of(remove=ctx.query.get("remove")))


@action("/workers/{id:str}/drain")
async def drain(ctx: PageContext, form: Form) -> Page | Redirect:
    fleet, worker_id = ctx.fleet, ctx.id_of("worker")
    options = form.convert({}, form.filled(*DRAIN_FIELDS), DrainOptions)
    snapshot = await fleet.with_circuits()
    if worker := snapshot.workers.get(worker_id):
        form.confirm(harm.drain_warning(snapshot, worker, removes=bool(form["remove"])))
        if form["was_drained"] and worker.lifecycle != "drained":
            form.problem = f"Nothing was removed: it is no longer drained, but {worker.status}. Look again."
    if form.is_valid:
        with form.capture():
            command = commands.remove if form["remove"] else commands.drain
            await fleet.run(command, worker_id, options, fleet.drain_timeout_secs, ctx.caller.name)
            if form["remove"] and worker and worker.lifecycle == "drained":
                return Redirect("/ui/workers", f"{worker.spec.url} is being removed.")
            return Redirect(ctx.path)
    return await _page(ctx, form)


@action("/workers/{id:str}/force")
async def force(ctx: PageContext, form: Form) -> Redirect:
    worker_id, seen = ctx.id_of("worker"), convert(form["drain_revision"], int, from_text=True)
    await ctx.fleet.run(commands.force, worker_id, seen, ctx.caller.name, removes=bool(form["remove"]))
    return Redirect(f"/ui/workers/{worker_id}/drain")


@action("/workers/{id:str}/resume")
async def resume(ctx: PageContext, _form: Form) -> Redirect:
    accepted = await ctx.fleet.run(commands.resume, ctx.id_of("worker"), ctx.caller.name)
    return Redirect(f"/ui/jobs/{accepted.job.id}")


async def _page(ctx: PageContext, form: Form) -> Page:
    view, worker_id = await FleetView.read(ctx.fleet), ctx.id_of("worker")
    if (row := view.rows.get(worker_id)) is None:
        return await removed_page(ctx, worker_id)
    values = await ctx.fleet.database.read(_progress, row.worker) | {
        "row": row,
        "worker": row.worker,
        "warning": harm.drain_warning(view.snapshot, row.worker, removes=bool(form["remove"])),
        "default_secs": ctx.fleet.drain_timeout_secs,
        "form": form,
    }
    return Page("drain.html", values, form.status, live=ctx.link(remove=form["remove"]))


def _progress(tx: Transaction, worker: Worker) -> dict[str, object]:
    leases = routers.leases(tx, worker.id)
    return {
        "routers": leases,
        "in_flight": sum(lease.in_flight for lease in leases),
        "requests": open_requests(tx, worker),
        "removal": commands.removal_of(tx, worker),
        "cut_due_at": commands.cut_due_at(tx, worker),
        "cut": routers.requests_cut(tx, worker),
    }
