"""Applying a desired fleet: the command, and the workflow that turns it into child jobs."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass

from msgspec import Struct

from corral.domain.address import parse_address
from corral.domain.errors import Conflict, CorralError
from corral.domain.jobs import Job
from corral.domain.snapshot import Snapshot
from corral.domain.specs import DrainOptions, ModelSettings, WorkerSpec
from corral.fleet import children, commands, replacements
from corral.fleet.replacements import Hold, Intent
from corral.fleetfile import diff
from corral.fleetfile.diff import Diff, Plan, Registry
from corral.fleetfile.format import DesiredFleet
from corral.jobs import transitions
from corral.jobs.workflow import Done, Fail, Outcome, Step, Wait, Workflow, in_transaction
from corral.store import events, job_families, job_items, jobs, models, snapshots
from corral.store.database import Transaction
from corral.workflows.definitions import REMOVE
from corral.workflows.services import StepContext

# Small enough that other writers never wait long for a large fleet.
_BATCH = 250
_SUPERSEDED = "superseded by a later apply"
# Each look at the replacements reads every worker, under the write lock.
_POLL_SECS_PER_WORKER = 0.001


@dataclass(frozen=True)
class Application:
    desired: DesiredFleet
    source: str
    variables: Mapping[str, str]
    prune: bool
    #: The identities of workers that another source lists, and that are so not pruned.
    spared: Collection[str] = ()
    #: Prune and move aliases whether or not the replacements serve.
    allow_outage: bool = False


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
    new = _inherited_workers(tx, application.desired)
    # Whatever an earlier apply has yet to change, this one's plan has decided anew.
    for earlier in jobs.open_for_workflow(tx, APPLY.name):
        if earlier.params["source"] == source and job_items.clear(tx, earlier.id, except_kind="new"):
            transitions.cancel(tx, APPLY, earlier, _SUPERSEDED, actor)
    changes = plan.diff
    if changes.is_empty:
        return changes, None

    counts = {name: len(getattr(changes, name)) for name in ("added", "changed", "removed", "models")}
    params = {"source": source, "actor": actor, "allow_outage": application.allow_outage, **counts}
    params["unlisted"] = len(changes.unlisted)
    job = transitions.enqueue(tx, APPLY, None, params)
    if changes.removed or changes.unlisted or changes.models:
        job_items.put(tx, job.id, "new", sorted({*new, *(change.url for change in changes.added)}))
    seal = tx.sealer.seal
    upserts = [_Upsert(u.spec, u.api_key and seal(u.api_key), u.api_key_env) for u in plan.upserts]
    job_items.put(tx, job.id, "upserts", upserts)
    job_items.put(tx, job.id, "removals", [change.worker_id for change in changes.removed])
    job_items.put(tx, job.id, "models", list(plan.models.items()))
    summary = ", ".join(f"{count} {name}" for name, count in counts.items() if count)
    events.record(tx, "fleet.applied", f"A fleet from the {source} was applied: {summary}", actor=actor, job_id=job.id)
    return changes, job


def _inherited_workers(tx: Transaction, desired: DesiredFleet) -> list[str]:
    """Those that the last apply added, if it left old ones in place. Its successor must wait for them too."""
    last = jobs.latest(tx, APPLY.name)
    if last is None or (last.state == "succeeded" and not last.params.get("unlisted")):
        return []
    return [url for url in job_items.read(tx, last.id, "new", str) if parse_address(url).identity in desired.workers]


@in_transaction
def apply_model_settings(tx: Transaction, context: StepContext) -> Outcome:
    """Set policies and aliases. An alias that moves to a model of new workers is left until they serve."""
    _set_models(tx, context.job, is_expanded=False)
    return Done({"models": context.job.params["models"]})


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
    if len(batch) == _BATCH:
        return Wait(0, "starting child jobs")
    return Done({"jobs": job.params["added"] + job.params["changed"]})


@in_transaction
def await_first_tries(tx: Transaction, context: StepContext) -> Outcome:
    """Let each new worker be probed once, and move the aliases that waited for them."""
    job = context.job
    if job.params["removed"] and not _allows_outage(job) and (starting := job_families.count_untried(tx, job.id)):
        return Wait(children.POLL_SECS, f"{starting} workers are being probed")
    return _set_models(tx, job, is_expanded=True) or Done()


@in_transaction
def prune_workers(tx: Transaction, context: StepContext) -> Outcome:
    """Drain and remove the workers of this source that are no longer listed, once their replacements serve."""
    job = context.job
    if not (removals := job_items.read(tx, job.id, "removals", str)):
        return Done({"jobs": job.params["removed"]})
    snapshot, source = snapshots.load(tx, Snapshot()), job.params["source"]
    removals = [worker_id for worker_id in removals if worker_id in snapshot.workers]
    leaving = {*removals, *jobs.busy_workers(tx, REMOVE.name)}
    held, holds = replacements.held_removals(snapshot, leaving, _intent(tx, job, snapshot, leaving))
    batch = [worker_id for worker_id in removals if _allows_outage(job) or worker_id not in held][:_BATCH]
    options = DrainOptions(reason=f"no longer listed in the {source}")
    for worker_id in batch:
        accepted = commands.remove(tx, worker_id, options, context.services.drain_timeout_secs, job.params["actor"])
        job_families.adopt(tx, job.id, accepted.job.id)
    if batch or not removals:
        job_items.replace(tx, job.id, "removals", sorted({*removals} - {*batch}))
    if len(batch) == len(removals):
        return Done({"jobs": job.params["removed"]})
    return Wait(0, "starting child jobs") if batch else _wait_or_fail(holds, snapshot)


def _set_models(tx: Transaction, job: Job, *, is_expanded: bool) -> Outcome | None:
    """Store the settings that can take effect now. Gives the wait, or the failure, of any that cannot."""
    if not (changes := dict(job_items.take(tx, job.id, "models", tuple[str, ModelSettings]))):
        return None
    may_wait = job_items.read(tx, job.id, "new", str) and not _allows_outage(job)
    snapshot = snapshots.load(tx, Snapshot()) if may_wait else Snapshot()
    moves = replacements.early_alias_moves(snapshot, changes)
    held = {name for pair in moves.values() for name in pair}
    if not is_expanded:
        # An alias that is dropped may be in the spec of a worker that has yet to be added.
        stored = snapshot.model_settings
        held |= {name for name in changes.keys() & stored.keys() if {*stored[name].aliases} - {*changes[name].aliases}}
    for name in changes.keys() - held:
        models.put(tx, name, changes[name], job.params["source"])
    job_items.put(tx, job.id, "models", [change for change in changes.items() if change[0] in held])
    if not moves:
        return None
    new = _intent(tx, job, snapshot, ()).new
    holds = [replacements.held_alias(snapshot, alias, target, new) for alias, (_, target) in moves.items()]
    return _wait_or_fail(holds, snapshot)


def _intent(tx: Transaction, job: Job, snapshot: Snapshot, leaving: Collection[str]) -> Intent:
    source, urls = job.params["source"], job_items.read(tx, job.id, "new", str)
    ids = {parse_address(w.spec.url).identity: w.id for w in snapshot.workers.values()} if urls else {}
    found = {url: ids.get(parse_address(url).identity) for url in urls}
    new = {worker_id for worker_id in found.values() if worker_id and worker_id not in leaving}
    missing = [url for url, worker_id in found.items() if worker_id not in new]
    return Intent(source, new, missing, {name for name, owner in models.sources(tx).items() if owner == source})


def _allows_outage(job: Job) -> bool:
    return bool(job.params.get("allow_outage"))


def _wait_or_fail(holds: list[Hold], snapshot: Snapshot) -> Outcome:
    if waiting := next((hold for hold in holds if hold.may_clear), None):
        return Wait(max(children.POLL_SECS, len(snapshot.workers) * _POLL_SECS_PER_WORKER), waiting.reason)
    advice = "To go ahead anyway, apply with --allow-outage, or remove the old workers by name"
    return Fail(f"{holds[0].reason}. The old workers go on serving. {advice}")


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
