"""The built-in workflows. Stored jobs refer to them, and to the kinds of their steps, by name."""

import dataclasses
from contextlib import suppress

from msgspec.structs import replace

from corral.domain.errors import Conflict
from corral.domain.jobs import Job, Step, StepRecord
from corral.domain.workers import Worker
from corral.jobs import transitions
from corral.jobs.workflow import Workflow
from corral.store import applies, child_jobs, deployments, events, jobs, rollouts, workers
from corral.store.database import Transaction

#: Longer than a check waits at a busy worker.
CHECKS_TIMEOUT_SECS = 4000.0


def changes_lifecycle(job: Job) -> bool:
    """Commands supersede only such jobs, so a job of any other workflow can drain or resume its own worker."""
    return job.workflow in WORKER_WORKFLOWS and bool(job.params.get("probe", True))


def _current_worker(tx: Transaction, job: Job) -> Worker | None:
    """The job's worker, unless a later command has outdated the job."""
    worker = workers.get(tx, job.subject.id) if job.subject else None
    return worker if worker and job.subject and worker.generation == job.subject.generation else None


def _record_failure(tx: Transaction, job: Job) -> None:
    worker = _current_worker(tx, job)
    if worker is None or not changes_lifecycle(job) or worker.lifecycle == "drained":
        return
    error = f"{job.workflow} {job.state}: {job.error}"
    if worker.lifecycle == "pending" and job.workflow == REFRESH.name and worker.facts:
        # No operator asked for this job, so the prober retries it. Until then the worker serves no model.
        workers.transition(tx, worker.id, "refresh_failed", facts=replace(worker.facts, models=()), health_error=error)
    elif worker.lifecycle == "pending":
        workers.transition(tx, worker.id, "job_failed")
    elif worker.staged:
        error += ". It is still reached as it was before the change"
        workers.set_staged_open(tx, worker.id, is_open=False)
    workers.update(tx, worker.id, job_error=error, cut=worker.cut and job.state != "cancelled")


def _why_worker_job_is_outdated(tx: Transaction, job: Job) -> str | None:
    if job.workflow == REMOVE.name and job.steps["delete_worker"].state == "succeeded":
        return None  # only declared steps are left
    return None if _current_worker(tx, job) else "its worker has since been changed or removed"


def _reopen_worker(tx: Transaction, job: Job) -> None:
    if changes_lifecycle(job) and (worker := _current_worker(tx, job)):
        if worker.lifecycle == "failed":
            workers.transition(tx, worker.id, "retry")
        workers.set_staged_open(tx, worker.id, is_open=True)
        has_cut = job.steps.get("cut_requests", StepRecord()).state == "succeeded"
        workers.update(tx, worker.id, job_error=None, cut=has_cut and worker.lifecycle == "draining")


def _retry_children(tx: Transaction, parent: Job) -> None:
    """One that a later command has outdated stays as it is, and fails its parent again."""
    for child in child_jobs.results(tx, parent.id, only_stopped=True):
        job = jobs.require(tx, child.result.job_id or child.id)
        with suppress(Conflict):
            transitions.retry(tx, WORKFLOWS[job.workflow], job, events.SYSTEM)


def _retry_maintenance(tx: Transaction, job: Job) -> None:
    """A worker whose job is out of date gets a new turn."""
    _retry_children(tx, job)
    for child in child_jobs.results(tx, job.id, only_stopped=True):
        if child.has_stopped:
            jobs.adopt(tx, None, child.id)
            job.steps["take_turns"] = StepRecord(attempts=job.steps["take_turns"].attempts)


def _record_stop(tx: Transaction, job: Job) -> None:
    applies.set_stopped(tx, job.id, job.state)


def _why_apply_is_outdated(tx: Transaction, job: Job) -> str | None:
    if job.error_code == "rollout_failed":
        return "a rollout cannot be retried. Apply the file again"
    later_sources = {later.params["source"] for later in jobs.later_of_workflow(tx, job)}
    has_successor = job.params["source"] in later_sources or applies.has_other_files_since(tx, job.id)
    return "a later fleet has been applied" if job.error_code == "superseded" or has_successor else None


def _retry_apply(tx: Transaction, job: Job) -> None:
    applies.set_stopped(tx, job.id, None)
    _retry_children(tx, job)


def _abort_rollout(tx: Transaction, job: Job) -> None:
    deployment = deployments.get(tx, job.deployment or "")
    if deployment and deployment.rollout_job_id == job.id:
        rollouts.abort(tx, deployment, f"its job was {job.state}: {job.error}")


def _keep_deployment(tx: Transaction, job: Job) -> None:
    if deployment := deployments.get(tx, job.deployment or ""):
        deployments.save(tx, replace(deployment, is_removing=False, cuts_requests=False))


def _for_worker(name: str, description: str, *steps: Step) -> Workflow:
    return Workflow(name, description, steps, _record_failure, _reopen_worker, _why_worker_job_is_outdated)


def _probing(**when: bool) -> tuple[Step, ...]:
    return (
        Step("detect_connection", when=when, timeout_secs=300),
        Step("detect_backend", after=("detect_connection",), when=when, retries=2, timeout_secs=30),
        Step("probe_model_info", after=("detect_backend",), when=when, retries=2, timeout_secs=30),
        Step("expand_ranks", after=("probe_model_info",), when=when, retries=2, on_failure="continue"),
        Step("load_tokenizer", after=("probe_model_info",), when=when, retries=2, timeout_secs=300),
        Step("apply_policies", after=("probe_model_info",)),
        Step(
            "verify",
            after=("expand_ranks", "load_tokenizer", "apply_policies"),
            when=when,
            retries=2,
            timeout_secs=CHECKS_TIMEOUT_SECS,
        ),
        Step("activate", after=("verify",), when=when),
    )


_DRAINING = (
    Step("await_requests"),
    Step("cut_requests", after=("await_requests",), when={"force": True}),
    Step("confirm_drained", after=("cut_requests",)),
)
_REMOVING = (*_DRAINING, Step("delete_worker", after=("confirm_drained",)))
_APPLYING = (
    Step("apply_model_settings"),
    Step("expand_workers", after=("apply_model_settings",)),
    Step("await_first_tries", after=("expand_workers",)),
    Step("prune_workers", after=("await_first_tries",)),
    Step("await_children", after=("prune_workers",)),
    Step("await_serving", after=("await_children",), when={"wait": True}),
)
_APPLYING_DEPLOYMENTS = (
    *_APPLYING[:2],
    Step("await_rollouts", after=("expand_workers",)),
    replace(_APPLYING[2], after=("await_rollouts",)),
    *_APPLYING[3:5],
    Step("prune_deployments", after=("await_children",)),
    replace(_APPLYING[5], after=("prune_deployments",)),
)
_ROLLING_OUT = (
    Step("start_canary"),
    Step("watch_canary", after=("start_canary",)),
    Step("replace_replicas", after=("watch_canary",)),
)
_ROLLING = (
    Step("take_turns"),
    Step("await_children", after=("take_turns",)),
    Step("confirm_all_drained", after=("await_children",)),
)

REGISTER = _for_worker("register", "Find out what a new worker serves, and route to it.", *_probing())
UPDATE = _for_worker("update", "Apply a changed spec, probing again if the change calls for it.", *_probing(probe=True))
RESUME = _for_worker("resume", "Probe a worker afresh, and put it back in service.", *_probing())
REFRESH = _for_worker("refresh", "Follow an engine whose models or version have changed.", *_probing())
DRAIN = _for_worker("drain", "Prove that a worker has no request left.", *_DRAINING)
REMOVE = _for_worker("remove", "Drain a worker, then forget it.", *_REMOVING)
ADD = Workflow("add", "Register several workers.", (Step("await_children"),), on_retry=_retry_children)
APPLY = Workflow(
    "apply", "Make the fleet match a file, or the flags.", _APPLYING, _record_stop, _retry_apply, _why_apply_is_outdated
)
APPLY_WITH_DEPLOYMENTS = dataclasses.replace(APPLY, steps=_APPLYING_DEPLOYMENTS)
MAINTAIN = Workflow(
    "maintain", "Drain or resume the selected workers, a few at a time.", _ROLLING, on_retry=_retry_maintenance
)
# No declared workflow can have a colon in its name, so these cannot take one's place.
ROLL_OUT = Workflow(
    "deployment:rollout",
    "Try a deployment's new revision, then replace the old replicas, or go back.",
    _ROLLING_OUT,
    _abort_rollout,
    why_outdated=lambda tx, job: "a rollout cannot be retried. Declare the change again, or restart the deployment",
    on_failure=(Step("await_rollback"),),
)
SCALE = Workflow(
    "deployment:scale", "Wait for a deployment to have the replicas that it wants.", (Step("await_replicas"),)
)
UNDEPLOY = Workflow(
    "deployment:remove",
    "Drain and stop a deployment's replicas, then forget it.",
    (Step("delete_deployment"),),
    _keep_deployment,
    why_outdated=lambda tx, job: "the deployment was kept. Remove it again",
)

WORKER_WORKFLOWS = {workflow.name: workflow for workflow in (REGISTER, UPDATE, RESUME, REFRESH, DRAIN, REMOVE)}
WORKFLOWS = WORKER_WORKFLOWS | {
    workflow.name: workflow for workflow in (ADD, APPLY, MAINTAIN, ROLL_OUT, SCALE, UNDEPLOY)
}
