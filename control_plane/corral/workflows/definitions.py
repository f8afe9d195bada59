"""The workflows. Stored jobs refer to them and their steps by name, so names must not change."""

from msgspec.structs import replace

from corral.domain.errors import Conflict
from corral.domain.jobs import Job
from corral.domain.workers import Worker
from corral.jobs.workflow import Step, Workflow
from corral.store import workers
from corral.store.database import Transaction
from corral.workflows import draining, probing
from corral.workflows.services import Services


def steers(job: Job) -> bool:
    """False for an update that changes nothing about how the worker is reached, and so probes nothing."""
    return bool(job.params.get("probe", True))


def _current_worker(tx: Transaction, job: Job) -> Worker | None:
    """The job's worker, unless a later command has outdated the job."""
    worker = workers.get(tx, job.worker_id) if job.worker_id else None
    return worker if worker and worker.generation == job.generation else None


def _explain_on_worker(tx: Transaction, job: Job) -> None:
    worker = _current_worker(tx, job)
    if worker is None or not steers(job) or worker.lifecycle == "drained":
        return
    fields = workers.Fields(job_error=f"{job.workflow} {job.state}: {job.error}")
    if worker.lifecycle == "pending" and job.workflow == REFRESH.name and worker.facts:
        # Nobody asked for this job, so nobody should have to retry it: the prober will, and routes nothing till then.
        nothing = replace(worker.facts, models=())
        fields.update({"lifecycle": "active", "facts": nothing, "health_error": fields["job_error"]})
    elif worker.lifecycle == "pending":
        fields["lifecycle"] = "failed"
    elif worker.staged:
        fields["job_error"] = f"{fields['job_error']}. It is still reached as it was before the change"
        workers.set_staged_open(tx, worker.id, is_open=False)
    workers.update(tx, worker.id, **fields)


def _reopen_worker(tx: Transaction, job: Job) -> None:
    worker = _current_worker(tx, job)
    if worker is None:
        message = f"Job {job.id} is out of date: its worker has since been changed or removed"
        raise Conflict(message, code="job_superseded")
    if steers(job):
        lifecycle = "pending" if worker.lifecycle == "failed" else worker.lifecycle
        workers.update(tx, worker.id, lifecycle=lifecycle, job_error=None)
        workers.set_staged_open(tx, worker.id, is_open=True)


def _workflow(name: str, description: str, *steps: Step[Services]) -> Workflow[Services]:
    return Workflow(name, description, steps, on_abandon=_explain_on_worker, on_retry=_reopen_worker)


_PROBING = (
    Step(probing.detect_connection, when=steers, timeout_secs=300),
    Step(probing.detect_backend, after=("detect_connection",), when=steers, retries=2, timeout_secs=30),
    Step(probing.probe_model_info, after=("detect_backend",), when=steers, retries=2, timeout_secs=30),
    Step(probing.expand_ranks, after=("probe_model_info",), when=steers, retries=2, on_failure="continue"),
    Step(probing.load_tokenizer, after=("probe_model_info",), when=steers, retries=2, timeout_secs=300),
    Step(probing.apply_policies, after=("probe_model_info",)),
    Step(probing.activate, after=("expand_ranks", "load_tokenizer", "apply_policies"), when=steers),
)
_DRAINING = (
    Step(draining.await_requests),
    Step(draining.cut_requests, after=("await_requests",), when=draining.is_forced),
    Step(draining.confirm_drained, after=("cut_requests",)),
)

REGISTER = _workflow("register", "Find out what a new worker serves, and route to it.", *_PROBING)
UPDATE = _workflow("update", "Apply a changed spec, probing again if the change calls for it.", *_PROBING)
RESUME = _workflow("resume", "Probe a worker afresh, and put it back in service.", *_PROBING)
REFRESH = _workflow("refresh", "Follow an engine whose models or version have changed.", *_PROBING)
DRAIN = _workflow("drain", "Prove that a worker has no request left.", *_DRAINING)
REMOVE = _workflow(
    "remove",
    "Drain a worker, then forget it.",
    *_DRAINING,
    Step(draining.delete_worker, after=("confirm_drained",)),
)

WORKER_WORKFLOWS = {workflow.name: workflow for workflow in (REGISTER, UPDATE, RESUME, REFRESH, DRAIN, REMOVE)}
