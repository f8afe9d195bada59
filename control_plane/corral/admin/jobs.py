"""/jobs"""

from datetime import datetime
from typing import Annotated, Any, Literal

from litestar import Response, Router, get, post
from litestar.di import NamedDependency
from litestar.openapi import ResponseSpec
from litestar.params import FromPath, FromQuery, QueryParameter
from msgspec import Struct
from msgspec.structs import asdict

from corral.admin.inputs import AnyRequest, actor, body_as, checked_id, takes
from corral.admin.views import Limit, Offset, moment
from corral.domain.declarations import SLUG_PATTERN, Decision, RunRequest
from corral.domain.decoding import suggestion
from corral.domain.errors import InvalidRequest
from corral.domain.jobs import Job, JobState, StepState
from corral.domain.outcomes import WorkerOutcome
from corral.fleet import approvals, job_commands, outcomes, runs
from corral.fleet.maintenance import Skipped
from corral.fleet.service import Fleet
from corral.store import jobs
from corral.store.database import Transaction
from corral.workflows.definitions import WORKFLOWS


class StepInfo(Struct, omit_defaults=True):
    name: str
    state: StepState
    attempts: int
    started_at: datetime | None
    finished_at: datetime | None
    output: Any
    waiting_for: str | None
    error: str | None
    code: str | None = None


class JobInfo(Struct):
    id: str
    workflow: str
    state: JobState
    error: str | None
    error_code: str | None
    parent_id: str | None
    worker_id: str | None
    worker_url: str | None
    deployment: str | None
    params: dict[str, Any]
    created_at: datetime
    finished_at: datetime | None
    steps: list[StepInfo]


class JobDetail(JobInfo):
    #: For a job over many workers, every one of them.
    workers: list[WorkerOutcome] | None = None


class JobList(Struct):
    jobs: list[JobInfo]
    total: int


class RunAccepted(Struct):
    status: Literal["accepted", "dry_run"]
    job_id: str | None
    worker_ids: list[str]
    warning: str | None
    #: Those of them that someone else has taken out of service, and that the job will leave alone.
    skipped: list[Skipped]


@get("/jobs", operation_id="list_jobs")
async def list_jobs(
    fleet: NamedDependency[Fleet],
    job_state: Annotated[JobState | None, QueryParameter(name="state")] = None,
    workflow: FromQuery[str | None] = None,
    worker_id: FromQuery[str | None] = None,
    deployment: Annotated[str | None, QueryParameter(pattern=SLUG_PATTERN)] = None,
    parent_id: FromQuery[str | None] = None,
    limit: Limit = 100,
    offset: Offset = 0,
) -> JobList:
    """Jobs, newest first."""
    if workflow not in (None, *WORKFLOWS) and workflow not in (known := await fleet.database.read(runs.workflow_names)):
        raise InvalidRequest(f"Unknown workflow {workflow!r}. {suggestion(workflow or '', known)}", param="workflow")
    worker_id = worker_id and checked_id(worker_id, "worker")
    parent_id = parent_id and checked_id(parent_id, "job")
    found, total = await fleet.read(
        jobs.page,
        limit=limit,
        offset=offset,
        state=job_state,
        workflow=workflow,
        worker_id=worker_id,
        deployment=deployment,
        parent_id=parent_id,
    )
    return JobList([job_view(job) for job in found], total)


@get("/jobs/{job_id:str}", operation_id="get_job")
async def get_job(fleet: NamedDependency[Fleet], job_id: FromPath[str]) -> JobDetail:
    """One job, its steps, and the outcome for each of its workers."""
    return await fleet.read(_job_detail, checked_id(job_id, "job"))


@post("/jobs/{job_id:str}/retry", status_code=202, operation_id="retry_job")
async def retry_job(fleet: NamedDependency[Fleet], request: AnyRequest, job_id: FromPath[str]) -> JobInfo:
    """Run a failed or cancelled job again, from the step at which it stopped."""
    return job_view(await fleet.run(job_commands.retry, checked_id(job_id, "job"), actor(request)))


@post("/jobs/{job_id:str}/cancel", status_code=202, operation_id="cancel_job")
async def cancel_job(fleet: NamedDependency[Fleet], request: AnyRequest, job_id: FromPath[str]) -> JobInfo:
    """Stop a job. A pending worker becomes `failed`; a draining one goes on draining."""
    return job_view(await fleet.run(job_commands.cancel, checked_id(job_id, "job"), actor(request)))


@post(
    "/jobs",
    status_code=202,
    operation_id="run_workflow",
    operation_class=takes(RunRequest),
    responses={200: ResponseSpec(RunAccepted, description="A dry run")},
)
async def run_workflow(
    fleet: NamedDependency[Fleet], request: AnyRequest, dry_run: FromQuery[bool] = False
) -> Response[RunAccepted]:
    """Run a declared workflow on the selected workers, or on all if none is selected."""
    run, known = await body_as(request, RunRequest), await fleet.with_circuits()
    if dry_run:
        plan = await fleet.database.read(runs.preview, known, run)
        return Response(RunAccepted("dry_run", None, plan.worker_ids, plan.warning, plan.skipped), status_code=200)
    job, plan = await fleet.run(runs.start, known, run, actor(request))
    accepted = RunAccepted("accepted", job.id, plan.worker_ids, plan.warning, plan.skipped)
    return Response(accepted, status_code=202, headers={"Location": f"/jobs/{job.id}"})


@post(
    "/jobs/{job_id:str}/approve",
    status_code=202,
    operation_id="approve_job",
    operation_class=takes(Decision, required=False),
)
async def approve_job(fleet: NamedDependency[Fleet], request: AnyRequest, job_id: FromPath[str]) -> JobInfo:
    """Let a job go on from its approval step. For a parent, it lets all of its children that wait go on."""
    return await _decide(fleet, request, job_id, is_approved=True)


@post(
    "/jobs/{job_id:str}/reject",
    status_code=202,
    operation_id="reject_job",
    operation_class=takes(Decision, required=False),
)
async def reject_job(fleet: NamedDependency[Fleet], request: AnyRequest, job_id: FromPath[str]) -> JobInfo:
    """Fail a job's approval step, or that of each of its children that wait."""
    return await _decide(fleet, request, job_id, is_approved=False)


async def _decide(fleet: Fleet, request: AnyRequest, job_id: str, *, is_approved: bool) -> JobInfo:
    decided = approvals.Decided(is_approved, actor(request), (await body_as(request, Decision)).reason)
    return job_view(await fleet.run(approvals.decide, checked_id(job_id, "job"), decided))


def _job_detail(tx: Transaction, job_id: str) -> JobDetail:
    job = jobs.require(tx, job_id)
    return JobDetail(**asdict(job_view(job)), workers=outcomes.of_job(tx, job))


def job_view(job: Job) -> JobInfo:
    steps = [
        StepInfo(n, s.state, s.attempts, moment(s.started_at), moment(s.finished_at), s.output, s.note, s.error, s.code)
        for n, s in job.steps.items()
    ]
    return JobInfo(
        id=job.id,
        workflow=job.workflow,
        state=job.state,
        error=job.error,
        error_code=job.error_code,
        parent_id=job.parent_id,
        worker_id=job.worker_id,
        worker_url=job.worker_url,
        deployment=job.deployment,
        params=job.params,
        created_at=moment(job.created_at),
        finished_at=moment(job.finished_at),
        steps=steps,
    )


routes = Router(
    "/",
    tags=["jobs"],
    route_handlers=[list_jobs, get_job, retry_job, cancel_job, run_workflow, approve_job, reject_job],
)
