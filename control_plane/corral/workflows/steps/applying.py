"""The steps that turn an applied fleet into child jobs."""

from collections.abc import Collection
from dataclasses import replace

from corral.domain import harm, sources
from corral.domain.address import parse_address
from corral.domain.errors import CorralError
from corral.domain.jobs import Job
from corral.domain.routes import Route
from corral.domain.snapshot import Snapshot
from corral.domain.specs import DrainOptions, ModelSettings
from corral.fleet import (
    commands,
    deployment_commands,
    deployment_planning,
    outcomes,
    replacements,
    route_commands,
    serving,
)
from corral.fleet.applying import SealedUpsert
from corral.fleet.replacements import Hold, Intent
from corral.jobs.workflow import Done, Fail, Outcome, Wait
from corral.store import deployments, job_items, jobs, models, routers, routes, snapshots
from corral.store.database import Transaction
from corral.workflows.definitions import REMOVE, ROLL_OUT, UNDEPLOY
from corral.workflows.steps import children
from corral.workflows.steps.base import FleetContext, sql_step

# Small enough that other writers never wait long for a large fleet.
_BATCH = 250
_EXAMPLES = 3


@sql_step
def apply_model_settings(tx: Transaction, context: FleetContext) -> Outcome:
    """Set policies, aliases and routes. One that moves to a model of new workers is left until they serve."""
    _set_models(tx, context, is_expanded=False)
    return Done({"models": context.job.params["models"]})


@sql_step
def expand_workers(tx: Transaction, context: FleetContext) -> Outcome:
    """Start a child job for each worker that is new or has changed."""
    job, source, actor = context.job, context.job.params["source"], context.job.params["actor"]
    batch = job_items.take(tx, job.id, "upserts", SealedUpsert, _BATCH)
    for item in batch:
        api_key = tx.sealer.unseal(item.sealed_key) if item.sealed_key else None
        if item.sealed_key and api_key is None:
            message = "this job runner has another CORRAL_SECRET_KEY than the process that took the file"
            raise CorralError(message, code="secret_key_mismatch")
        accepted = commands.upsert(
            tx, item.spec, api_key, item.api_key_env, source, actor, adopts=item.adopts, probes=item.probes
        )
        jobs.adopt(tx, job.id, accepted.job.id)
    if len(batch) == _BATCH:
        return Wait(0, "starting child jobs")
    return Done({"jobs": job.params.get("upserts", job.params["added"] + job.params["changed"])})


@sql_step
def await_rollouts(tx: Transaction, context: FleetContext) -> Outcome:
    """Wait for the rollouts of its deployments, and fail if one does not succeed."""
    rollouts, _ = jobs.page(tx, parent_id=context.job.id, workflow=ROLL_OUT.name, limit=None)
    if left := [one for one in rollouts if one.is_open]:
        return Wait(children.POLL_SECS, f"{len(left)} of {len(rollouts)} rollouts left{_example(left[0])}")
    if stopped := [one for one in rollouts if one.state != "succeeded"]:
        reasons = (
            f"the rollout of {one.deployment} {'failed' if one.state == 'failed' else 'was cancelled'}: {one.error}"
            for one in stopped[:_EXAMPLES]
        )
        return Fail("; ".join(reasons), "rollout_failed")
    return Done({"rollouts": len(rollouts)})


@sql_step
def prune_deployments(tx: Transaction, context: FleetContext) -> Outcome:
    """Remove the deployments of this source that are no longer listed, now that all that is listed has started."""
    job = context.job
    for name in job_items.take(tx, job.id, deployment_planning.PRUNED, str):
        if (deployment := deployments.get(tx, name)) and deployment.source == job.params["source"]:
            jobs.adopt(tx, job.id, deployment_commands.remove(tx, name, job.params["actor"]).id)
    removals, _ = jobs.page(tx, parent_id=job.id, workflow=UNDEPLOY.name, limit=None)
    if left := [one for one in removals if one.is_open]:
        return Wait(children.POLL_SECS, f"{len(left)} left{_example(left[0])}")
    if stopped := next((one for one in removals if one.state != "succeeded"), None):
        return Fail(f"the deployment {stopped.deployment} was not removed: {stopped.error}", "child_failed")
    return Done({"jobs": len(removals)})


@sql_step
def await_first_tries(tx: Transaction, context: FleetContext) -> Outcome:
    """Let each new worker be probed once, and move the aliases and routes that waited for them."""
    job = context.job
    if job.params["removed"] and not _allows_outage(job) and (starting := jobs.count_untried_children(tx, job.id)):
        return Wait(children.POLL_SECS, f"{starting} workers are being probed")
    return _set_models(tx, context, is_expanded=True) or Done()


@sql_step
def prune_workers(tx: Transaction, context: FleetContext) -> Outcome:
    """Drain and remove the workers of this source that are no longer listed, once their replacements serve."""
    job = context.job
    if not (removals := job_items.read(tx, job.id, "removals", str)):
        return Done({"jobs": job.params["removed"]})
    snapshot, source = _with_circuits(tx, context), job.params["source"]
    present = [snapshot.workers[worker_id] for worker_id in removals if worker_id in snapshot.workers]
    removals = [worker.id for worker in present if worker.source == source]
    if adopted := [worker for worker in present if worker.source != source]:
        outcomes.add_decided(tx, job, [outcomes.skipped(worker, "it has another owner now") for worker in adopted])
    leaving = {*removals, *jobs.busy_workers(tx, REMOVE.name)}
    held, holds = replacements.held_removals(snapshot, leaving, _intent(tx, job, snapshot, leaving))
    batch = [worker_id for worker_id in removals if _allows_outage(job) or worker_id not in held][:_BATCH]
    options = DrainOptions(reason=f"no longer listed in the {sources.describe(source)}")
    timeout_secs = context.services.drain_timeout_secs
    for worker_id in batch:
        accepted = commands.remove(tx, worker_id, options, timeout_secs, job.params["actor"], "pruned")
        jobs.adopt(tx, job.id, accepted.job.id)
    if batch or adopted or not removals:
        job_items.replace(tx, job.id, "removals", sorted({*removals} - {*batch}))
    if len(batch) == len(removals):
        return Done({"jobs": job.params["removed"]})
    if batch:
        return Wait(0, "starting child jobs")
    return _wait_for_reports(tx, context, snapshot) or _wait_or_fail(holds, snapshot)


@sql_step
def await_serving(tx: Transaction, context: FleetContext) -> Outcome:
    """Wait until every listed worker is ready, or has been drained by someone, and its models are served."""
    job, snapshot = context.job, _with_circuits(tx, context)
    (listed,) = job_items.read(tx, job.id, "listed", serving.Listed)
    verdict = serving.check(tx, snapshot, listed, job.params["source"])
    if verdict.unsettled:
        worker = verdict.unsettled[0]
        example = f"{worker.spec.url} is {worker.status}" + (f": {worker.last_error}" if worker.last_error else "")
        return Wait(children.poll_secs(len(snapshot.workers)), f"{len(verdict.unsettled)} worker(s) left; {example}")
    if verdict.deploying:
        return Wait(children.POLL_SECS, f"{len(verdict.deploying)} deployment(s) left; {verdict.deploying[0]}")
    if verdict.problems and (wait := _wait_for_reports(tx, context, snapshot)):
        return wait
    urls = {spec.url for spec in listed.specs.values()}
    outcomes.decide(tx, job, [*(one for one in outcomes.decided(tx, job) if one.url not in urls), *verdict.workers])
    if verdict.problems:
        more = f"; and {len(verdict.problems) - _EXAMPLES} more" if verdict.problems[_EXAMPLES:] else ""
        return Fail("; ".join(verdict.problems[:_EXAMPLES]) + more, "not_serving")
    return Done({"workers": len(urls) - len(verdict.workers)})


def _example(child: Job) -> str:
    return f"; {child.deployment}" + (f": {child.waiting_for}" if child.waiting_for else "")


def _with_circuits(tx: Transaction, context: FleetContext) -> Snapshot:
    snapshot, failing = snapshots.load(tx, context.services.feed.snapshot), routers.failing(tx)
    return replace(snapshot, failing=failing) if failing else snapshot


def _wait_for_reports(tx: Transaction, context: FleetContext, snapshot: Snapshot) -> Wait | None:
    """A step fails for an open circuit only on new reports: a worker may have recovered since the last ones."""
    if not snapshot.failing or routers.have_reported_since(tx, context.record.started_at or tx.now):
        return None
    return Wait(children.POLL_SECS, "a circuit is open, and the routers have yet to report whether it still is")


def _set_models(tx: Transaction, context: FleetContext, *, is_expanded: bool) -> Outcome | None:
    """Store the settings that can take effect now. Gives the wait, or the failure, of any that cannot."""
    job = context.job
    changes = dict(job_items.take(tx, job.id, "models", tuple[str, ModelSettings]))
    route_changes = dict(job_items.take(tx, job.id, "routes", tuple[str, Route | None]))
    if not (changes or route_changes):
        return None
    may_wait = (job_items.read(tx, job.id, "new", str) or job.params.get("deployments")) and not _allows_outage(job)
    snapshot = snapshots.load(tx, context.services.feed.snapshot) if may_wait else Snapshot()
    moves = replacements.early_alias_moves(snapshot, changes)
    held = {name for pair in moves.values() for name in pair}
    new = _intent(tx, job, snapshot, ()).new if may_wait else ()
    holds = [replacements.held_alias(snapshot, alias, target, new) for alias, (_, target) in moves.items()]
    # A new route is stored at once, so that it is there when a worker that had its name is renamed.
    in_use = {*snapshot.routes, *(alias for one in snapshot.model_settings.values() for alias in one.aliases)}
    moved = {name: route for name, route in route_changes.items() if name in in_use}
    change = harm.Change(model_settings=changes, routes=route_changes)
    holds += replacements.held_routes(snapshot, change, moved, new)
    # They move together, since they may lead to each other.
    waiting = moved if holds or not is_expanded else {}
    due = {name: route for name, route in route_changes.items() if name not in waiting}
    route_commands.store(tx, due, job.params["source"], job.params["actor"])
    job_items.put(tx, job.id, "routes", list(waiting.items()))
    # A name goes from a route to an alias, or back, in one transaction.
    held |= {name for name, settings in changes.items() if waiting.keys() & settings.aliases}
    if waiting or not is_expanded:
        # An alias that is dropped may be in the spec of a worker that has yet to be added.
        stored = snapshot.model_settings
        held |= {name for name in changes.keys() & stored.keys() if {*stored[name].aliases} - {*changes[name].aliases}}
    for name in changes.keys() - held:
        models.put(tx, name, changes[name], job.params["source"])
    job_items.put(tx, job.id, "models", [change for change in changes.items() if change[0] in held])
    return _wait_or_fail(holds, snapshot) if holds else None


def _intent(tx: Transaction, job: Job, snapshot: Snapshot, leaving: Collection[str]) -> Intent:
    source, urls = job.params["source"], job_items.read(tx, job.id, "new", str)
    ids = {parse_address(w.spec.url).identity: w.id for w in snapshot.workers.values()} if urls else {}
    found = {url: ids.get(parse_address(url).identity) for url in urls}
    new = {worker_id for worker_id in found.values() if worker_id and worker_id not in leaving}
    missing = [url for url, worker_id in found.items() if worker_id not in new]
    declared = {name for name, owner in models.sources(tx).items() if owner == source}
    own_routes = (name for name, owner in routes.sources(tx).items() if owner == source and snapshot.find_route(name))
    return Intent(source, new, missing, declared.union(*map(snapshot.models_behind, own_routes)))


def _allows_outage(job: Job) -> bool:
    return bool(job.params.get("allow_outage"))


def _wait_or_fail(holds: list[Hold], snapshot: Snapshot) -> Outcome:
    if waiting := next((hold for hold in holds if hold.may_clear), None):
        return Wait(children.poll_secs(len(snapshot.workers)), waiting.reason)
    advice = "To go ahead anyway, apply with --allow-outage, or remove the old workers by name"
    return Fail(f"{holds[0].reason}. The old workers go on serving. {advice}", "no_replacement")
