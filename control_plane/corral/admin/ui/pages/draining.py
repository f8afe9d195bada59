"""Taking one worker out of service, watching it empty, and putting it back."""

from corral.admin.ui.forms import Form
from corral.admin.ui.pages.worker import removed_page
from corral.admin.ui.routes import action, page
from corral.admin.ui.visit import Page, Redirect, Visit
from corral.domain.specs import DrainOptions
from corral.fleet import commands
from corral.store import jobs, routers
from corral.workflows.definitions import REMOVE

DRAIN_FIELDS = ("reason", "timeout_secs", "force")


@page("/workers/{id:str}/drain")
async def show(visit: Visit) -> Page:
    return await _page(visit, Form.of(remove=visit.query.get("remove")))


@action("/workers/{id:str}/drain")
async def drain(visit: Visit, form: Form) -> Page | Redirect:
    fleet, worker_id = visit.fleet, visit.id_of("worker")
    options = form.convert({}, form.filled(*DRAIN_FIELDS), DrainOptions)
    snapshot = await fleet.with_circuits()
    if (worker := snapshot.workers.get(worker_id)) and snapshot.drain_warning(worker):
        ask_to_confirm(form)
    if form.is_sound:
        with form.catching():
            command = commands.remove if form["remove"] else commands.drain
            await fleet.run(command, worker_id, options, fleet.drain_timeout_secs, visit.caller.name)
            if form["remove"] and worker and worker.lifecycle == "drained":
                return Redirect("/ui/workers", f"{worker.spec.url} is being removed.")
            return Redirect(visit.path)
    return await _page(visit, form)


@action("/workers/{id:str}/resume")
async def resume(visit: Visit, _form: Form) -> Redirect:
    accepted = await visit.fleet.run(commands.resume, visit.id_of("worker"), visit.caller.name)
    return Redirect(f"/ui/jobs/{accepted.job.id}")


def ask_to_confirm(form: Form) -> None:
    form.require("confirmed", "Tick this to go on.")


async def _page(visit: Visit, form: Form) -> Page:
    fleet, worker_id = visit.fleet, visit.id_of("worker")
    leases = await fleet.database.read(routers.leases, worker_id)
    open_jobs = await fleet.database.read(jobs.open_for_worker, worker_id)
    snapshot = await fleet.with_circuits()
    worker = snapshot.workers.get(worker_id)
    if worker is None:
        return await removed_page(visit, worker_id)
    context = {
        "worker": worker,
        "routers": leases,
        "in_flight": sum(lease.in_flight for lease in leases),
        "is_being_removed": any(job.workflow == REMOVE.name for job in open_jobs),
        "warning": snapshot.drain_warning(worker),
        "default_secs": fleet.drain_timeout_secs,
        "form": form,
    }
    return Page("drain.html", context, form.status, live=visit.link(remove=form["remove"]))


ROUTES = [show, drain, resume]
