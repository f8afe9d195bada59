"""The list of jobs, and one job as its workflow's graph."""

from typing import get_args

from corral.admin.inputs import checked_id
from corral.admin.ui import job_workers, retrying
from corral.admin.ui.context import Page, PageContext, Redirect
from corral.admin.ui.fleet_view import FleetView
from corral.admin.ui.forms import Form, fingerprint
from corral.admin.ui.routes import action, page
from corral.domain.declarations import Decision
from corral.domain.decoding import convert
from corral.domain.errors import Conflict, InvalidRequest
from corral.domain.jobs import Job, JobState
from corral.fleet import approvals, job_commands, outcomes, runs
from corral.store import applies, jobs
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
        deployment=query.get("deployment") or None,
        url_part=query.get("q", ""),
    )
    workflows = await ctx.fleet.database.read(runs.workflow_names)
    context = {"jobs": found, "total": total, "paging": paging, "states": _STATES, "workflows": workflows}
    return Page("jobs.html", context)


@page("/jobs/{id:str}")
async def show(ctx: PageContext) -> Page:
    view = await FleetView.read(ctx.fleet)
    return Page("job.html", await ctx.fleet.database.read(_job_values, ctx, view) | {"view": view, "form": Form()})


def _job_values(tx: Transaction, ctx: PageContext, view: FleetView) -> dict[str, object]:
    job = jobs.require(tx, ctx.id_of("job"))
    awaiting = approvals.awaiting_under(tx, job) if job.is_open else []
    results = outcomes.of_job(tx, job) or []
    everyone = job_workers.listed(job, results, view)
    wanted = [one for one in everyone if ctx.query.get("show", "") in ("", one.group)]
    paging = ctx.paging.within(len(wanted))
    shown = wanted[paging.offset : paging.offset + paging.size]
    return {
        "job": job,
        "workflow": job.definition,
        "outdated": job_commands.outdated(tx, job),
        "retry_question": retrying.question(tx, job, view.snapshot),
        "awaiting": awaiting,
        "asked": _fingerprint(awaiting),
        "cut": outcomes.requests_cut(job) or sum(one.requests_cut or 0 for one in results),
        "apply_number": applies.number_of_job(tx, job.id),
        "groups": job_workers.count(everyone),
        "workers": shown,
        "worker_jobs": jobs.get_many(tx, [one.result.job_id for one in shown if one.result.job_id]),
        "total": len(wanted),
        "paging": paging,
        "children": jobs.page(tx, parent_id=job.id, limit=paging.size)[0] if job.subject else [],
    }


@action("/jobs/{id:str}/retry")
async def retry(ctx: PageContext, form: Form) -> Redirect:
    job_id, snapshot = ctx.id_of("job"), await ctx.fleet.with_circuits()

    def retry_as_asked(tx: Transaction) -> None:
        question = retrying.question(tx, jobs.require(tx, job_id), snapshot)
        if question and fingerprint(question) != form["asked"]:
            raise Conflict("Nothing was retried: what a retry would do has changed. Try again")
        job_commands.retry(tx, job_id, ctx.caller.name)

    await ctx.fleet.run(retry_as_asked)
    return Redirect(f"/ui/jobs/{job_id}")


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
    return fingerprint(asked)


def _state(ctx: PageContext) -> JobState | None:
    return next((state for state in _STATES if state == ctx.query.get("state")), None)
