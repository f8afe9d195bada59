"""Draining, removing and resuming one worker."""

from corral.admin.ui.context import Page, PageContext, Redirect
from corral.admin.ui.forms import Form
from corral.admin.ui.pages.worker import removed_page
from corral.admin.ui.routes import action, page
from corral.admin.worker_views import open_requests
from corral.domain import harm
from corral.domain.specs import DrainOptions
from corral.fleet import commands
from corral.store import jobs, routers
from corral.workflows.definitions import REMOVE

DRAIN_FIELDS = ("reason", "timeout_secs", "force")


@page("/workers/{id:str}/drain")
async def show(ctx: PageContext) -> Page:
    return await _page(ctx, Form.of(remove=ctx.query.get("remove")))


@action("/workers/{id:str}/drain")
async def drain(ctx: PageContext, form: Form) -> Page | Redirect:
    fleet, worker_id = ctx.fleet, ctx.id_of("worker")
    options = form.convert({}, form.filled(*DRAIN_FIELDS), DrainOptions)
    snapshot = await fleet.with_circuits()
    if (worker := snapshot.workers.get(worker_id)) and harm.drain_warning(
        snapshot, worker, removes=bool(form["remove"])
    ):
        ask_to_confirm(form)
    if form.is_valid:
        with form.capture():
            command = commands.remove if form["remove"] else commands.drain
            await fleet.run(command, worker_id, options, fleet.drain_timeout_secs, ctx.caller.name)
            if form["remove"] and worker and worker.lifecycle == "drained":
                return Redirect("/ui/workers", f"{worker.spec.url} is being removed.")
            return Redirect(ctx.path)
    return await _page(ctx, form)


@action("/workers/{id:str}/resume")
async def resume(ctx: PageContext, _form: Form) -> Redirect:
    accepted = await ctx.fleet.run(commands.resume, ctx.id_of("worker"), ctx.caller.name)
    return Redirect(f"/ui/jobs/{accepted.job.id}")


def ask_to_confirm(form: Form) -> None:
    form.require("confirmed", "Check this box to continue.")


async def _page(ctx: PageContext, form: Form) -> Page:
    fleet, worker_id = ctx.fleet, ctx.id_of("worker")
    leases = await fleet.database.read(routers.leases, worker_id)
    open_jobs = await fleet.database.read(jobs.open_for_worker, worker_id)
    snapshot = await fleet.with_circuits()
    worker = snapshot.workers.get(worker_id)
    if worker is None:
        return await removed_page(ctx, worker_id)
    values = {
        "worker": worker,
        "routers": leases,
        "requests": await fleet.database.read(open_requests, worker),
        "in_flight": sum(lease.in_flight for lease in leases),
        "is_being_removed": any(job.workflow == REMOVE.name for job in open_jobs),
        "warning": harm.drain_warning(snapshot, worker, removes=bool(form["remove"])),
        "default_secs": fleet.drain_timeout_secs,
        "form": form,
    }
    return Page("drain.html", values, form.status, live=ctx.link(remove=form["remove"]))
