"""The list of jobs, and one job as its workflow's graph."""

from typing import get_args

from corral.admin.inputs import checked_id
from corral.admin.ui import graph
from corral.admin.ui.context import Page, PageContext, Redirect
from corral.admin.ui.forms import Form
from corral.admin.ui.routes import action, page
from corral.domain.jobs import JobState
from corral.fleet import commands
from corral.store import jobs
from corral.workflows.definitions import WORKFLOWS

_STATES: tuple[JobState, ...] = get_args(JobState)


@page("/jobs")
async def listing(ctx: PageContext) -> Page:
    paging, query = ctx.paging, ctx.query
    found, total = await ctx.fleet.read(
        jobs.page,
        limit=paging.size,
        offset=paging.offset,
        state=_state(ctx),
        workflow=query.get("workflow") or None,
        worker_id=checked_id(query["worker"], "worker") if query.get("worker") else None,
        url_part=query.get("q", ""),
    )
    context = {"jobs": found, "total": total, "paging": paging, "states": _STATES, "workflows": list(WORKFLOWS)}
    return Page("jobs.html", context)


@page("/jobs/{id:str}")
async def show(ctx: PageContext) -> Page:
    read, paging = ctx.fleet.database.read, ctx.paging
    job = await read(jobs.require, ctx.id_of("job"))
    counts = await read(jobs.count_children, job.id)
    children, total = await read(
        jobs.page, parent_id=job.id, state=_state(ctx), limit=paging.size, offset=paging.offset
    )
    context = {
        "job": job,
        "workflow": job.definition,
        "graph": graph.lay_out(job.definition),
        "workers": (await ctx.fleet.feed.current()).workers,
        "counts": {state: counts[state] for state in _STATES if state in counts},
        "children": children,
        "total": total,
        "paging": paging,
    }
    return Page("job.html", context)


@action("/jobs/{id:str}/retry")
async def retry(ctx: PageContext, _form: Form) -> Redirect:
    job = await ctx.fleet.run(commands.retry_job, ctx.id_of("job"), ctx.caller.name)
    return Redirect(f"/ui/jobs/{job.id}")


@action("/jobs/{id:str}/cancel")
async def cancel(ctx: PageContext, _form: Form) -> Redirect:
    job = await ctx.fleet.run(commands.cancel_job, ctx.id_of("job"), ctx.caller.name)
    return Redirect(f"/ui/jobs/{job.id}")


def _state(ctx: PageContext) -> JobState | None:
    return next((state for state in _STATES if state == ctx.query.get("state")), None)
