"""Applying a desired fleet: plan the change, and store it as the work lists of one `apply` job."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace

from msgspec import Struct

from corral.domain.address import parse_address
from corral.domain.jobs import Job
from corral.domain.snapshot import Snapshot
from corral.domain.specs import WorkerSpec
from corral.fleet import declaring
from corral.fleet.declaring import DeclarationPlan, Environment
from corral.fleetfile import diff
from corral.fleetfile.diff import Diff, Plan, Registry
from corral.fleetfile.format import DesiredFleet
from corral.hooks.programs import HooksDir
from corral.jobs import transitions
from corral.store import events, job_items, jobs, models, snapshots
from corral.store.database import Transaction
from corral.workflows.definitions import APPLY, REMOVE


@dataclass(frozen=True)
class Application:
    desired: DesiredFleet
    source: str
    variables: Mapping[str, str]
    prune: bool
    #: The identities of workers that another source lists. They are not pruned.
    spared: Collection[str] = ()
    #: Prune and move aliases whether or not the replacements serve.
    allow_outage: bool = False
    hooks_dir: HooksDir = field(default_factory=HooksDir)


class SealedUpsert(Struct, omit_defaults=True):
    spec: WorkerSpec
    sealed_key: str | None = None
    api_key_env: str | None = None


def preview(tx: Transaction, known: Snapshot, application: Application) -> Plan:
    return _plan(tx, known, application)[0]


def apply(tx: Transaction, known: Snapshot, application: Application, actor: str) -> tuple[Diff, Job | None]:
    """There is no job if there is nothing to change."""
    (plan, declared), source = _plan(tx, known, application), application.source
    new = _inherited_workers(tx, application.desired)
    # This plan replaces whatever an earlier apply has yet to do.
    for earlier in jobs.open_for_workflow(tx, APPLY.name):
        if earlier.params["source"] == source and job_items.clear(tx, earlier.id, except_kind="new"):
            transitions.cancel(tx, APPLY, earlier, "superseded by a later apply", actor, "superseded")
    changes = plan.diff
    if changes.is_empty:
        return changes, None

    # Before any worker is added, so that the file's own gates hold for its workers.
    declaring.store(tx, declared, source, actor)
    counted = ("added", "changed", "removed", "models", "workflows", "notifications")
    counts = {name: len(getattr(changes, name)) for name in counted}
    params = {"source": source, "actor": actor, "allow_outage": application.allow_outage, **counts}
    params["unlisted"] = len(changes.unlisted)
    job = transitions.enqueue(tx, APPLY, None, params)
    if changes.removed or changes.unlisted or changes.models:
        job_items.put(tx, job.id, "new", sorted({*new, *(change.url for change in changes.added)}))
    seal = tx.sealer.seal
    upserts = [SealedUpsert(u.spec, u.api_key and seal(u.api_key), u.api_key_env) for u in plan.upserts]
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


def _plan(tx: Transaction, known: Snapshot, application: Application) -> tuple[Plan, DeclarationPlan]:
    desired, source, variables, prune = (
        application.desired,
        application.source,
        application.variables,
        application.prune,
    )
    declared = declaring.plan(tx, desired, source, Environment(variables, application.hooks_dir), prune=prune)
    registry = Registry(
        snapshots.load(tx, known), jobs.busy_workers(tx, REMOVE.name), models.sources(tx), application.spared
    )
    desired = replace(desired, problems=[*desired.problems, *declared.problems])
    plan = diff.plan(desired, registry, source, variables, prune=prune)
    plan.diff.workflows, plan.diff.notifications = declared.workflow_changes, declared.notification_changes
    return plan, declared
