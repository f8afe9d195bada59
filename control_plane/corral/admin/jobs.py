"""/jobs and /workflows"""

from datetime import datetime
from typing import Annotated, Any

from litestar import Router, get, post
from litestar.di import NamedDependency
from litestar.params import FromPath, FromQuery, QueryParameter
from msgspec import Struct

from corral.admin.inputs import AnyRequest, actor, checked_id
from corral.admin.views import Limit, Offset, moment
from corral.domain.decoding import suggestion
from corral.domain.errors import InvalidRequest
from corral.domain.jobs import Job, JobState, Step, StepState
from corral.fleet import commands
from corral.fleet.service import Fleet
from corral.store import jobs
from corral.workflows.definitions import WORKFLOWS
from corral.workflows.steps import CATALOG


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
    params: dict[str, Any]
    created_at: datetime
    finished_at: datetime | None
    steps: list[StepInfo]


class JobList(Struct):
    jobs: list[JobInfo]
    total: int


class StepDefinition(Struct):
    name: str
    kind: str
    description: str
    after: list[str]
    retries: int
    timeout_secs: float
    on_failure: str


class WorkflowDefinition(Struct):
    name: str
    description: str
    steps: list[StepDefinition]


class WorkflowList(Struct):
    workflows: list[WorkflowDefinition]


@get("/jobs", operation_id="list_jobs")
async def list_jobs(
    fleet: NamedDependency[Fleet],
    job_state: Annotated[JobState | None, QueryParameter(name="state")] = None,
    workflow: FromQuery[str | None] = None,
    worker_id: FromQuery[str | None] = None,
    parent_id: FromQuery[str | None] = None,
    limit: Limit = 100,
    offset: Offset = 0,
) -> JobList:
    """Jobs, newest first."""
    if workflow is not None and workflow not in WORKFLOWS:
        raise InvalidRequest(f"Unknown workflow {workflow!r}. {suggestion(workflow, WORKFLOWS)}", param="workflow")
    worker_id = worker_id and checked_id(worker_id, "worker")
    parent_id = parent_id and checked_id(parent_id, "job")
    found, total = await fleet.read(
        jobs.page,
        limit=limit,
        offset=offset,
        state=job_state,
        workflow=workflow,
        worker_id=worker_id,
        parent_id=parent_id,
    )
    return JobList([job_view(job) for job in found], total)


@get("/jobs/{job_id:str}", operation_id="get_job")
async def get_job(fleet: NamedDependency[Fleet], job_id: FromPath[str]) -> JobInfo:
    """One job and its steps."""
    return job_view(await fleet.read(jobs.require, checked_id(job_id, "job")))


@post("/jobs/{job_id:str}/retry", status_code=202, operation_id="retry_job")
async def retry_job(fleet: NamedDependency[Fleet], request: AnyRequest, job_id: FromPath[str]) -> JobInfo:
    """Run a failed or cancelled job again, from the step at which it stopped."""
    return job_view(await fleet.run(commands.retry_job, checked_id(job_id, "job"), actor(request)))


@post("/jobs/{job_id:str}/cancel", status_code=202, operation_id="cancel_job")
async def cancel_job(fleet: NamedDependency[Fleet], request: AnyRequest, job_id: FromPath[str]) -> JobInfo:
    """Stop a job. A pending worker becomes `failed`; a draining one goes on draining."""
    return job_view(await fleet.run(commands.cancel_job, checked_id(job_id, "job"), actor(request)))


@get("/workflows", operation_id="list_workflows")
async def list_workflows() -> WorkflowList:
    """The definitions that jobs run."""
    found = [WorkflowDefinition(w.name, w.description, list(map(_step_view, w.steps))) for w in WORKFLOWS.values()]
    return WorkflowList(found)


def _step_view(step: Step) -> StepDefinition:
    text = CATALOG.step_kinds[step.kind].__doc__ or ""
    return StepDefinition(
        step.name, step.kind, text, list(step.after), step.retries, step.timeout_secs, step.on_failure
    )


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
        params=job.params,
        created_at=moment(job.created_at),
        finished_at=moment(job.finished_at),
        steps=steps,
    )


routes = Router("/", tags=["jobs"], route_handlers=[list_jobs, get_job, retry_job, cancel_job, list_workflows])
