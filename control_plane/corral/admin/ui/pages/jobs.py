"""The list of jobs, and one job as its workflow's graph."""

import hashlib
from typing import get_args

from corral.admin.inputs import checked_id
from corral.admin.ui.context import Page, PageContext, Redirect
from corral.admin.ui.forms import Form
from corral.admin.ui.routes import action, page
from corral.domain.declarations import Decision
from corral.domain.decoding import convert
from corral.domain.errors import Conflict, InvalidRequest
from corral.domain.jobs import Job, JobState
from corral.fleet import approvals, job_commands, outcomes, runs
from corral.store import jobs
from corral.store.database import Transaction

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
    workflows = await ctx.fleet.database.read(runs.workflow_names)
    context = {"jobs": found, "total": total, "paging": paging, "states": _STATES, "workflows": workflows}
    return Page("jobs.html", context)


@page("/jobs/{id:str}")
async def show(ctx: PageContext) -> Page:
    read, paging = ctx.fleet.database.read, ctx.paging
    job = await read(jobs.require, ctx.id_of("job"))
    counts = await read(jobs.count_children, job.id)
    children, total = await read(
        jobs.page, parent_id=job.id, state=_state(ctx), limit=paging.size, offset=paging.offset
    )
    awaiting = await read(approvals.awaiting_under, job) if job.is_open else []
    context = {
        "job": job,
        "workflow": job.definition,
        "awaiting": awaiting,
        "asked": _fingerprint(awaiting),
        "form": Form(),
        "workers": (await ctx.fleet.feed.current()).workers,
        "counts": {state: counts[state] for state in _STATES if state in counts},
        "children": children,
        "outcomes": await read(outcomes.of_job, job),
        "total": total,
        "paging": paging,
    }
    return Page("job.html", context)


@action("/jobs/{id:str}/retry")
async def retry(ctx: PageContext, _form: Form) -> Redirect:
    job = await ctx.fleet.run(job_commands.retry, ctx.id_of("job"), ctx.caller.name)
    return Redirect(f"/ui/jobs/{job.id}")


@action("/jobs/{id:str}/cancel")
async def cancel(ctx: PageContext, _form: Form) -> Redirect:
    job = await ctx.fleet.run(job_commands.cancel, ctx.id_of("job"), ctx.caller.name)
    return Redirect(f"/ui/jobs/{job.id}")


@action("/jobs/{id:str}/decide")
async def decide(ctx: PageContext, form: Form) -> Redirect:
    job_id, is_approved = ctx.id_of("job"), form["verdict"] == "approve"
    if form["verdict"] not in ("approve", "reject"):
        raise InvalidRequest("Choose Approve or Reject")
    decided = approvals.Decided(is_approved, ctx.caller.name, convert(form.filled("reason"), Decision).reason)

    def decide_as_shown(tx: Transaction) -> None:
        if _fingerprint(approvals.awaiting_under(tx, jobs.require(tx, job_id))) != form["asked"]:
            raise Conflict("Nothing was decided: what waits for an approval has changed. Look again")
        approvals.decide(tx, job_id, decided)

    await ctx.fleet.run(decide_as_shown)
    return Redirect(f"/ui/jobs/{job_id}", "Approved." if is_approved else "Rejected.")


def _fingerprint(awaiting: list[Job]) -> str:
    asked = [(job.id, name) for job in awaiting for name, step in job.steps.items() if step.code == approvals.AWAITING]
    return hashlib.sha256(repr(asked).encode()).hexdigest()[:16]


def _state(ctx: PageContext) -> JobState | None:
    return next((state for state in _STATES if state == ctx.query.get("state")), None)
