"""Running a declared workflow on the selected workers, as one job with a child for each."""

import hashlib
from dataclasses import dataclass

import msgspec

from corral.domain import harm
from corral.domain.declarations import LIFECYCLE_ACTIONS, DeclaredWorkflow, RunRequest
from corral.domain.decoding import suggestion
from corral.domain.errors import Conflict, InvalidRequest
from corral.domain.jobs import Definition, Job, Step, StepRecord
from corral.domain.snapshot import Snapshot
from corral.domain.workers import Worker
from corral.fleet.maintenance import SELECTED, Skipped, explain_drain, select, store_selection
from corral.jobs.workflow import Workflow
from corral.store import declarations, events, job_items, jobs, snapshots, workers
from corral.store.database import Transaction
from corral.workflows.building import build, declared_step
from corral.workflows.definitions import WORKFLOWS

#: The job's item that holds its children's definition, so that an edit changes no run that has begun.
DEFINITION = "definition"
#: Its list of the stopped children that are to be retried, each when its turn comes.
TO_RETRY = "to_retry"
_ROLL = "roll"


@dataclass(frozen=True)
class Preview:
    definition: Definition
    variables: list[str]
    worker_ids: list[str]
    skipped: list[Skipped]
    warning: str | None

    def fingerprint(self, run: RunRequest) -> str:
        return hashlib.sha256(msgspec.json.encode([self, run])).hexdigest()


def preview(tx: Transaction, known: Snapshot, run: RunRequest) -> Preview:
    declared, snapshot = _require_own(tx, run.workflow), snapshots.load(tx, known)
    if missing := [
        name for name, value in (declared.params | run.params).items() if value is None and name in declared.params
    ]:
        message = f"The workflow {run.workflow} needs the params {', '.join(missing)}"
        raise InvalidRequest(message, code="missing_required_parameter", param="params")
    if declared.has_action("remove") and not run.has_selector:
        raise InvalidRequest(
            f"{run.workflow} removes workers, so select them by pool, labels or worker_ids", param="pool"
        )
    if unknown := [worker_id for worker_id in run.worker_ids or () if worker_id not in snapshot.workers]:
        raise InvalidRequest(f"No worker has the id {unknown[0]}", code="worker_not_found", param="worker_ids")
    definition, ids = build(run.workflow, declared), select(snapshot, run)
    skipped = skipped_among([snapshot.workers[worker_id] for worker_id in ids], run, definition)
    if len(skipped) == len(ids):
        message = f"Every selected worker would be left alone. For {skipped[0].url}, {skipped[0].reason}"
        raise Conflict(f"{message}. To run on it anyway, name it in worker_ids", code="no_workers_selected")
    _refuse_overlap(tx, None, run.workflow, definition, ids)
    variables = sorted({name for _, hook in declared.webhooks() for name in hook.variables.values()})
    return Preview(definition, variables, ids, skipped, _warning(snapshot, declared, run, ids))


def start(tx: Transaction, known: Snapshot, run: RunRequest, actor: str) -> tuple[Job, Preview]:
    planned = preview(tx, known, run)
    # Naming its variables in the job's own row keeps their values stored, even if the workflow is edited.
    roll = Step(_ROLL, params={"variables": planned.variables})
    params = {"request": msgspec.to_builtins(run), "actor": actor}
    job = jobs.insert(tx, run.workflow, Definition(planned.definition.description, (roll,)), None, params)
    store_selection(tx, job, snapshots.load(tx, known), planned.worker_ids)
    job_items.put(tx, job.id, DEFINITION, [planned.definition])
    events.record_job(tx, job, "job.started", actor, f"{len(planned.worker_ids)} worker(s) selected")
    return job, planned


def workflow_names(tx: Transaction) -> list[str]:
    """Those that jobs may have: built in, declared, or no longer declared."""
    return [*WORKFLOWS, *sorted({*declarations.all_workflows(tx), *jobs.workflow_names(tx)} - WORKFLOWS.keys())]


def changes_service(definition: Definition) -> bool:
    return any(step.kind in LIFECYCLE_ACTIONS for step in definition.all_steps)


def cuts_requests(definition: Definition) -> bool:
    steps = filter(None, map(declared_step, definition.all_steps))
    return any(options and options.force for step in steps for options in (step.drain, step.remove))


def default_reason(workflow: str) -> str:
    return f"the workflow {workflow}"


def is_held(worker: Worker, workflow: str) -> bool:
    """Whether someone has drained it, or another workflow has with a reason of its own."""
    if not worker.is_out_of_service:
        return False
    owner = worker.drain_owner.workflow if worker.drain_owner else None
    return owner is None or (owner != workflow and worker.drain_reason != default_reason(owner))


def drain_identity(worker: Worker) -> str:
    """Tells the drain that a run was asked to take over from a later one."""
    return f"{worker.drain_revision} {worker.drain_reason or ''}"


def is_held_against(job: Job, worker: Worker) -> bool:
    return is_held(worker, job.workflow) and drain_identity(worker) != job.params.get("taken_drain")


def holding_drain(job: Job) -> Step | None:
    """The step of a declared workflow that has drained the job's worker, unless a later one has undone that."""
    done = [s for s in job.definition.steps if s.kind in LIFECYCLE_ACTIONS and job.steps[s.name].state == "succeeded"]
    return done[-1] if done and done[-1].kind == "drain" else None


def skipped_among(selected: list[Worker], run: RunRequest, definition: Definition) -> list[Skipped]:
    """A run that drains or resumes leaves alone what others have drained, unless it names the worker."""
    if run.worker_ids is not None or not changes_service(definition):
        return []
    held = (worker for worker in selected if is_held(worker, run.workflow))
    return [Skipped(worker.id, worker.spec.url, explain_drain(worker)) for worker in held]


def _warning(snapshot: Snapshot, declared: DeclaredWorkflow, run: RunRequest, ids: list[str]) -> str | None:
    if not declared.has_action("drain", "remove"):
        return None
    if not declared.has_action("resume", "remove") and (run.max_unavailable or len(ids)) < len(ids):
        return f"{run.workflow} leaves its workers drained, so the run will wait for someone to resume them"
    return harm.bulk_warning(snapshot, ids, (run.max_unavailable or 1) if declared.has_action("resume") else None)


def _refuse_overlap(tx: Transaction, own_id: str | None, workflow: str, definition: Definition, ids: list[str]) -> None:
    for other in jobs.open_with_step(tx, _ROLL):
        if other.subject or other.id == own_id or set(ids).isdisjoint(job_items.read(tx, other.id, SELECTED, str)):
            continue
        (theirs,) = job_items.read(tx, other.id, DEFINITION, Definition)
        if other.workflow == workflow or (changes_service(theirs) and changes_service(definition)):
            message = f"Job {other.id} is already running {other.workflow} on some of these workers"
            raise Conflict(message, code="run_in_progress")


def _on_retry(tx: Transaction, job: Job) -> None:
    if job.subject:
        _prepare_childs_retry(tx, job, job.subject.id)
        return
    (definition,) = job_items.read(tx, job.id, DEFINITION, Definition)
    _refuse_overlap(tx, job.id, job.workflow, definition, job_items.read(tx, job.id, SELECTED, str))
    children, _ = jobs.page(tx, parent_id=job.id, limit=None)
    job_items.replace(tx, job.id, TO_RETRY, [child.id for child in children if child.state in ("failed", "cancelled")])


def _prepare_childs_retry(tx: Transaction, job: Job, worker_id: str) -> None:
    worker = workers.get(tx, worker_id)
    _refuse_overlap(tx, job.parent_id, job.workflow, job.definition, [worker_id])
    if worker and not worker.is_out_of_service and (drain := holding_drain(job)):
        rest = job.definition.steps[job.definition.steps.index(drain) :]
        stopped_at = next((step for step in reversed(rest) if job.steps[step.name].state != "pending"), drain)
        # Someone has resumed the worker, and the step counts on its being drained.
        if stopped_at.kind not in ("resume", "remove"):
            job.steps |= {step.name: StepRecord(attempts=job.steps[step.name].attempts) for step in rest}


def _why_outdated(tx: Transaction, job: Job) -> str | None:
    if job.subject is None:
        return None
    if workers.get(tx, job.subject.id) is None and not job.definition.outlives_subject:
        return "its worker has since been removed"
    handlers = (job.steps[step.name] for step in job.definition.on_failure if step.kind in LIFECYCLE_ACTIONS)
    if any(record.attempts and record.state != "skipped" for record in handlers):
        return "its on_failure steps have drained or resumed its worker. Retry its run"
    return None


#: What a retry does, for every workflow of an operator's own.
DECLARED = Workflow("", "", (), on_retry=_on_retry, why_outdated=_why_outdated)


def _require_own(tx: Transaction, name: str) -> DeclaredWorkflow:
    if name in WORKFLOWS:
        message = f"{name} is a built-in workflow, which /workers, /maintenance and /fleet start"
        raise InvalidRequest(message, code="builtin_workflow", param="workflow")
    if (declared := declarations.find_workflow(tx, name)) is None:
        own = declarations.all_workflows(tx).keys() - WORKFLOWS.keys()
        message = f"No workflow is named {name!r}. {suggestion(name, own)}"
        raise InvalidRequest(message, code="workflow_not_found", param="workflow")
    return declared
