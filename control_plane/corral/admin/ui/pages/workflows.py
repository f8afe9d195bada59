"""The workflows as graphs, starting a declared one, and the receivers of notifications."""

import msgspec

from corral.admin.notifications import notification_views
from corral.admin.ui.context import Page, PageContext, Redirect
from corral.admin.ui.forms import Form
from corral.admin.ui.routes import action, page
from corral.admin.workflows import definition_of, workflow_view
from corral.domain.declarations import RunRequest
from corral.fleet import runs
from corral.fleetfile import export
from corral.store import declarations, jobs
from corral.workflows.definitions import WORKFLOWS

_RECENT_JOBS = 15


@page("/workflows")
async def listing(ctx: PageContext) -> Page:
    stored = await ctx.fleet.database.read(declarations.all_workflows)
    values = {
        "workflows": [workflow_view(name, stored) for name in {**stored, **WORKFLOWS}],
        "notifications": await ctx.fleet.database.read(notification_views),
    }
    return Page("workflows.html", values)


@page("/workflows/{name:str}")
async def show(ctx: PageContext) -> Page:
    return await _page(ctx, Form())


@action("/workflows/{name:str}")
async def start(ctx: PageContext, form: Form) -> Page | Redirect:
    """The first post shows the workers that would be run on. The second starts the job, if they are still the same."""
    fields = form.filled("pool", "max_unavailable") | {"labels": form.labels(), "params": form.pairs("params")}
    fields |= {"worker_ids": [form["worker"]]} if form["worker"] else {}
    run = form.convert({"workflow": ctx.request.path_params["name"]}, fields, RunRequest, worker_ids="worker")
    if form.is_valid:
        with form.capture(worker_ids="worker"):
            known = await ctx.fleet.with_circuits()
            planned = await ctx.fleet.database.read(runs.preview, known, run)
            if form["start"] != (fingerprint := planned.fingerprint(run)):
                return await _page(ctx, form, planned, fingerprint)
            job, _ = await ctx.fleet.run(runs.start, known, run, ctx.caller.name)
            return Redirect(f"/ui/jobs/{job.id}")
    return await _page(ctx, form)


async def _page(ctx: PageContext, form: Form, planned: runs.Preview | None = None, fingerprint: str = "") -> Page:
    name, read = ctx.request.path_params["name"], ctx.fleet.database.read
    stored, workers = await read(declarations.all_workflows), (await ctx.fleet.feed.current()).workers
    view = workflow_view(name, stored)
    values = {
        "view": view,
        "workflow": definition_of(name, stored),
        "text": export.to_yaml(msgspec.to_builtins(view.declared)) if view.declared else "",
        "jobs": (await read(jobs.page, workflow=name, limit=_RECENT_JOBS))[0],
        "form": form,
        "pools": sorted({worker.spec.pool for worker in workers.values()}),
        "urls": {worker.id: worker.spec.url for worker in workers.values()},
        "planned": planned,
        "cuts": planned and runs.cuts_requests(planned.definition),
        "fingerprint": fingerprint,
    }
    return Page("workflow.html", values, form.status, live=ctx.path)
