"""Applying a desired fleet: the command, and the workflow that turns it into child jobs."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

from msgspec import Struct

from corral.domain.errors import Conflict, CorralError
from corral.domain.jobs import Job
from corral.domain.snapshot import Snapshot
from corral.domain.specs import DrainOptions, ModelSettings, WorkerSpec
from corral.fleet import children, commands
from corral.fleetfile import diff
from corral.fleetfile.diff import Diff, Plan, Registry
from corral.fleetfile.format import DesiredFleet
from corral.jobs import transitions
from corral.jobs.workflow import Done, Outcome, Step, Wait, Workflow, in_transaction
from corral.store import events, job_families, job_items, jobs, models, snapshots, workers
from corral.store.database import Transaction
from corral.workflows.definitions import REMOVE
from corral.workflows.services import StepContext

# Small enough that other writers never wait long for a large fleet.
_BATCH = 250
_SUPERSEDED = "superseded by a later apply"


@dataclass(frozen=True)
class Application:
    desired: DesiredFleet
    source: str
    variables: Mapping[str, str]
    prune: bool
    #: The identities of workers that another source lists, and that are so not pruned.
    spared: Collection[str] = ()


class _Upsert(Struct, omit_defaults=True):
    spec: WorkerSpec
    sealed_key: str | None = None
    api_key_env: str | None = None


def preview(tx: Transaction, known: Snapshot, application: Application) -> Plan:
    registry = Registry(
        snapshots.load(tx, known), jobs.busy_workers(tx, REMOVE.name), models.sources(tx), application.spared
    )
    return diff.plan(application.desired, registry, application.source, application.variables, prune=application.prune)


def apply(tx: Transaction, known: Snapshot, application: Application, actor: str) -> tuple[Diff, Job | None]:
    """There is no job if there is nothing to change."""
    plan, source = preview(tx, known, application), application.source
    # Whatever an earlier apply has yet to change, this one's plan has decided anew.
    for earlier in jobs.open_for_workflow(tx, APPLY.name):
        if earlier.params["source"] == source and job_items.clear(tx, earlier.id):
            transitions.cancel(tx, APPLY, earlier, _SUPERSEDED, actor)
    changes = plan.diff
    if changes.is_empty:
        return changes, None

    counts = {name: len(getattr(changes, name)) for name in ("added", "changed", "removed", "models")}
    job = transitions.enqueue(tx, APPLY, None, {"source": source, "actor": actor, **counts})
    seal = tx.sealer.seal
    upserts = [_Upsert(u.spec, u.api_key and seal(u.api_key), u.api_key_env) for u in plan.upserts]
    job_items.put(tx, job.id, "upserts", upserts)
    job_items.put(tx, job.id, "removals", [change.worker_id for change in changes.removed])
    job_items.put(tx, job.id, "models", list(plan.models.items()))
    summary = ", ".join(f"{count} {name}" for name, count in counts.items() if count)
    events.record(tx, "fleet.applied", f"A fleet from the {source} was applied: {summary}", actor=actor, job_id=job.id)
    return changes, job


@in_transaction
def apply_model_settings(tx: Transaction, context: StepContext) -> Outcome:
    """Set policies and aliases."""
    changed = job_items.take(tx, context.job.id, "models", tuple[str, ModelSettings])
    for name, settings in changed:
        models.put(tx, name, settings, context.job.params["source"])
    return Done({"models": len(changed)})


@in_transaction
def expand_workers(tx: Transaction, context: StepContext) -> Outcome:
    """Start a child job for each worker that is new or has changed."""
    job = context.job
    batch = job_items.take(tx, job.id, "upserts", _Upsert, _BATCH)
    for item in batch:
        api_key = tx.sealer.unseal(item.sealed_key) if item.sealed_key else None
        if item.sealed_key and api_key is None:
            raise CorralError("this job runner has another CORRAL_SECRET_KEY than the process that took the file")
        accepted = commands.upsert(tx, item.spec, api_key, item.api_key_env, job.params["source"], job.params["actor"])
        job_families.adopt(tx, job.id, accepted.job.id)
    return _more_or_done(batch, job.params["added"] + job.params["changed"])


@in_transaction
def await_first_tries(tx: Transaction, context: StepContext) -> Outcome:
    """Let new workers whose engines are up begin to serve before old ones go."""
    if not context.job.params["removed"]:
        return Done()
    starting = job_families.count_untried(tx, context.job.id)
    return Wait(children.POLL_SECS, f"{starting} workers are being probed") if starting else Done()


@in_transaction
def prune_workers(tx: Transaction, context: StepContext) -> Outcome:
    """Start a child job that drains and removes each worker of this source that is no longer listed."""
    job = context.job
    batch = job_items.take(tx, job.id, "removals", str, _BATCH)
    options = DrainOptions(reason=f"no longer listed in the {job.params['source']}")
    for worker_id in batch:
        if workers.get(tx, worker_id):
            accepted = commands.remove(tx, worker_id, options, context.services.drain_timeout_secs, job.params["actor"])
            job_families.adopt(tx, job.id, accepted.job.id)
    return _more_or_done(batch, job.params["removed"])


def _more_or_done(batch: list[Any], total: int) -> Outcome:
    return Wait(0, "starting child jobs") if len(batch) == _BATCH else Done({"jobs": total})


def _on_retry(tx: Transaction, job: Job) -> None:
    if job.error == _SUPERSEDED or any(
        later.params["source"] == job.params["source"] for later in jobs.later_of_workflow(tx, job)
    ):
        raise Conflict(f"Job {job.id} is out of date: a later fleet has been applied", code="job_superseded")
    children.retry_failed(tx, job)


APPLY = Workflow(
    "apply",
    "Make the fleet match a file, or the flags.",
    (
        Step(apply_model_settings),
        Step(expand_workers, after=("apply_model_settings",)),
        Step(await_first_tries, after=("expand_workers",)),
        Step(prune_workers, after=("await_first_tries",)),
        Step(children.await_children, after=("prune_workers",)),
    ),
    on_retry=_on_retry,
)
