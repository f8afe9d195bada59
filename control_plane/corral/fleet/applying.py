"""Applying a desired fleet: plan the change, and store it as the work lists of one `apply` job."""

from collections.abc import Collection
from dataclasses import dataclass, field, replace

import msgspec
from msgspec import Struct

from corral.domain import sources
from corral.domain.address import parse_address
from corral.domain.applies import ApplyContent
from corral.domain.deployment_rights import DeploymentRights
from corral.domain.errors import Conflict
from corral.domain.jobs import Job
from corral.domain.snapshot import Snapshot
from corral.domain.specs import WorkerSpec
from corral.fleet import declaring, deployment_planning, history, outcomes, serving
from corral.fleet.declaring import DeclarationPlan
from corral.fleet.serving import Listed
from corral.fleetfile import planning
from corral.fleetfile.diff import Diff
from corral.fleetfile.format import DesiredFleet
from corral.fleetfile.ownership import Options
from corral.fleetfile.planning import Plan, Registry
from corral.hooks.programs import HooksDir
from corral.jobs import transitions
from corral.store import applies, events, job_items, jobs, models, routes, snapshots
from corral.store.database import Transaction
from corral.workflows.definitions import APPLY, APPLY_WITH_DEPLOYMENTS, REMOVE

_COUNTED = ("added", "changed", "removed", "deployments", "models", "routes", "workflows", "notifications")


@dataclass(frozen=True)
class Application:
    desired: DesiredFleet
    options: Options
    #: Prune and move aliases whether or not the replacements serve.
    allow_outage: bool = False
    hooks_dir: HooksDir = field(default_factory=HooksDir)
    message: str | None = None
    rollback_to: int | None = None
    #: It is refused unless the fleet has one of these versions.
    if_match: Collection[str] | None = None
    #: It is refused unless its diff has this fingerprint.
    reviewed: str | None = None
    #: By the flags of the process that takes it.
    deployment_rights: DeploymentRights = field(default_factory=DeploymentRights)


class SealedUpsert(Struct, omit_defaults=True):
    spec: WorkerSpec
    sealed_key: str | None = None
    api_key_env: str | None = None
    adopts: bool = False
    probes: bool = False


def preview(tx: Transaction, known: Snapshot, application: Application) -> tuple[Diff, str]:
    """With the version of the fleet that it was made from."""
    snapshot = snapshots.load(tx, known)
    return _plan(tx, snapshot, application)[0].diff, history.version(tx, snapshot)


def apply(tx: Transaction, known: Snapshot, application: Application, actor: str) -> tuple[Diff, Job | None]:
    """There is no job if there is nothing to change, to retry or to wait for."""
    snapshot, options = snapshots.load(tx, known), application.options
    plan, declared = _plan(tx, snapshot, application)
    if application.reviewed and application.reviewed != plan.diff.fingerprint:
        message = "Nothing was applied: the file or the fleet has changed. Review the new difference"
        raise Conflict(message, code="fleet_changed")
    new = _inherited_workers(tx, application.desired, options.source)
    # This plan replaces whatever an earlier apply has yet to do.
    for earlier in jobs.open_for_workflow(tx, APPLY.name):
        if earlier.params["source"] == options.source and job_items.clear(
            tx, earlier.id, "upserts", "removals", "models", "routes", deployment_planning.PRUNED
        ):
            transitions.cancel(tx, APPLY, earlier, "superseded by a later apply", actor, "superseded")
    job = None
    if plan.upserts or not plan.diff.is_empty or _must_wait(tx, snapshot, application):
        # Before any worker is added, so that the file's own gates hold for its workers.
        declaring.store(tx, declared, options.source, actor)
        job = _start_job(tx, plan, application, new, actor)
    if application.desired.files:
        _record(tx, plan.diff, application, job, actor)
    return plan.diff, job


def _must_wait(tx: Transaction, snapshot: Snapshot, application: Application) -> bool:
    options = application.options
    return options.wait and not serving.check(tx, snapshot, Listed.of(application.desired), options.source).is_serving


def _start_job(tx: Transaction, plan: Plan, application: Application, new: list[str], actor: str) -> Job:
    diff, options = plan.diff, application.options
    params = {"source": options.source, "actor": actor, "allow_outage": application.allow_outage, "wait": options.wait}
    counts = {name: len(getattr(diff, name)) for name in (*_COUNTED, "unlisted")}
    workflow = APPLY_WITH_DEPLOYMENTS if diff.deployments else APPLY
    job = transitions.enqueue(tx, workflow, None, params | counts | {"upserts": len(plan.upserts)})
    deployment_planning.start(tx, diff.deployments, application.desired, job)
    if diff.removed or diff.unlisted or diff.models or diff.routes:
        job_items.put(tx, job.id, "new", sorted({*new, *(change.url for change in diff.added)}))
    upserts = [
        SealedUpsert(one.spec, one.api_key and tx.sealer.seal(one.api_key), one.api_key_env, one.adopts, one.probes)
        for one in plan.upserts.values()
    ]
    job_items.put(tx, job.id, "upserts", upserts)
    job_items.put(tx, job.id, "removals", [change.worker_id for change in diff.removed])
    job_items.put(tx, job.id, "models", list(plan.models.items()))
    job_items.put(tx, job.id, "routes", list(plan.routes.items()))
    job_items.put(tx, job.id, "listed", [Listed.of(application.desired)] if options.wait else [])
    planned = [(one.worker_id, one.url) for one in (*diff.added, *diff.changed, *diff.removed)]
    outcomes.plan(
        tx, job, dict.fromkeys(planned + [(one.worker_id, one.url) for one in diff.unready if one.is_retried])
    )
    said = f" ({application.message})" if application.message else ""
    message = f"A fleet from the {sources.describe(options.source)} was applied: {_summary(diff) or 'no change'}{said}"
    events.record(tx, "fleet.applied", message, actor=actor, job_id=job.id)
    return job


def _record(tx: Transaction, diff: Diff, application: Application, job: Job | None, actor: str) -> None:
    """An exact repeat that does nothing, as at each start with --fleet, is left out of the history."""
    source, files, message = application.options.source, application.desired.files, application.message
    if job is None and (latest := applies.page(tx, source=source, limit=1)[0]):
        last, content = applies.require(tx, latest[0].number)
        if (last.state, last.message, content.files) == ("succeeded", message, files):
            return
    applies.insert(
        tx,
        source,
        ApplyContent(files, msgspec.to_builtins(diff)),
        actor=actor,
        message=message,
        summary=_summary(diff),
        job_id=job and job.id,
        rollback_to=application.rollback_to,
    )


def _summary(diff: Diff) -> str:
    return ", ".join(f"{count} {name}" for name in _COUNTED if (count := len(getattr(diff, name))))


def _inherited_workers(tx: Transaction, desired: DesiredFleet, source: str) -> list[str]:
    """Those that the last apply added, if it left old ones in place. Its successor must wait for them too."""
    last = jobs.latest(tx, APPLY.name, source)
    if last is None or (last.state == "succeeded" and not last.params.get("unlisted")):
        return []
    return [url for url in job_items.read(tx, last.id, "new", str) if parse_address(url).identity in desired.workers]


def _plan(tx: Transaction, snapshot: Snapshot, application: Application) -> tuple[Plan, DeclarationPlan]:
    desired, options = application.desired, application.options
    if application.if_match is not None and history.version(tx, snapshot) not in application.if_match:
        message = "The fleet has changed since this plan was made, so nothing was applied. Plan again"
        raise Conflict(message, code="fleet_changed", status=412)
    declared = declaring.plan(tx, desired, options, application.hooks_dir)
    registry = Registry(snapshot, jobs.busy_workers(tx, REMOVE.name), models.sources(tx), routes.sources(tx))
    deployed = deployment_planning.plan(tx, desired, options, application.deployment_rights)
    problems = [*desired.problems, *declared.problems, *deployed.problems]
    plan = planning.plan(replace(desired, problems=problems), registry, options, deployed.changes)
    plan.diff.deployment_warnings = deployed.warnings
    plan.diff.workflows, plan.diff.notifications = declared.workflow_changes, declared.notification_changes
    plan.diff.unlisted_settings += declared.unlisted + deployed.unlisted
    # Otherwise a worker that failed long ago would fail, or hold up, an apply that is about something else.
    if options.wait or plan.diff.is_empty:
        plan.retry_failed()
    return plan, declared
