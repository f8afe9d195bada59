"""The list of jobs, and one job as its workflow's graph."""

from typing import get_args

from corral.admin.inputs import checked_id
from corral.admin.ui import graph
from corral.admin.ui.forms import Form
from corral.admin.ui.paging import Paging
from corral.admin.ui.routes import action, page
from corral.admin.ui.visit import Page, Redirect, Visit
from corral.domain.jobs import JobState
from corral.fleet import job_control
from corral.fleet.job_control import WORKFLOWS
from corral.store import job_families, jobs

_STATES: tuple[JobState, ...] = get_args(JobState)


@page("/jobs")
async def listing(visit: Visit) -> Page:
    paging, query = Paging.read(visit.query), visit.query
    found, total = await visit.fleet.read(
        jobs.page,
        limit=paging.size,
        offset=paging.offset,
        state=_state(visit),
        workflow=query.get("workflow") or None,
        worker_id=checked_id(query["worker"], "worker") if query.get("worker") else None,
        url_part=query.get("q", ""),
    )
    context = {"jobs": found, "total": total, "paging": paging, "states": _STATES, "workflows": list(WORKFLOWS)}
    return Page("jobs.html", context)


@page("/jobs/{id:str}")
async def show(visit: Visit) -> Page:
    read, paging = visit.fleet.database.read, Paging.read(visit.query)
    job = await read(jobs.require, visit.id_of("job"))
    counts = await read(job_families.count_by_state, job.id)
    children, total = await read(
        jobs.page, parent_id=job.id, state=_state(visit), limit=paging.size, offset=paging.offset
    )
    workflow = WORKFLOWS[job.workflow]
    context = {
        "job": job,
        "workflow": workflow,
        "graph": graph.lay_out(workflow),
        "workers": (await visit.fleet.feed.current()).workers,
        "counts": {state: counts[state] for state in _STATES if state in counts},
        "children": children,
        "total": total,
        "paging": paging,
    }
    return Page("job.html", context)


@action("/jobs/{id:str}/retry")
async def retry(visit: Visit, _form: Form) -> Redirect:
    job = await visit.fleet.run(job_control.retry, visit.id_of("job"), visit.caller.name)
    return Redirect(f"/ui/jobs/{job.id}")


@action("/jobs/{id:str}/cancel")
async def cancel(visit: Visit, _form: Form) -> Redirect:
    job = await visit.fleet.run(job_control.cancel, visit.id_of("job"), visit.caller.name)
    return Redirect(f"/ui/jobs/{job.id}")


def _state(visit: Visit) -> JobState | None:
    return next((state for state in _STATES if state == visit.query.get("state")), None)


ROUTES = [listing, show, retry, cancel]
