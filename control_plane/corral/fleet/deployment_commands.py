"""What an operator can ask of a deployment. Each command is one transaction: the change, its job and its event."""

import uuid

from msgspec.structs import replace

from corral.domain.declarations import check_slug
from corral.domain.decoding import InvalidValue
from corral.domain.deployment_rights import DeploymentRights
from corral.domain.deployment_specs import MAX_DEPLOYMENTS, DeploymentSpec, Scale, describe_replicas, most_replicas
from corral.domain.deployments import Deployment, Revision, RevisionRecord
from corral.domain.errors import Conflict, InvalidRequest, NotFound
from corral.domain.jobs import Job
from corral.domain.specs import API_SOURCE, DrainOptions, Role
from corral.fleet import commands
from corral.jobs import transitions
from corral.jobs.workflow import Workflow
from corral.store import deployments, drivers, events, jobs
from corral.store.database import Transaction
from corral.workflows.definitions import ROLL_OUT, SCALE, UNDEPLOY, WORKFLOWS

_CUT = DrainOptions(force=True, reason="its deployment was removed")


def rights(tx: Transaction, own: DeploymentRights) -> DeploymentRights:
    """Those of the process that runs each driver. While none does, this process's own flags stand in."""
    local_engines, namespaces = drivers.allowed(tx, "local"), drivers.allowed(tx, "kubernetes")
    return DeploymentRights(local_engines or own.local_engines, namespaces or own.namespaces)


def problem(spec: DeploymentSpec, stored: Deployment | None, allowed: DeploymentRights) -> InvalidRequest | None:
    """Why a deployment cannot be given this spec."""
    if stored and stored.driver == "up":
        return InvalidValue("", f"{stored.name} belongs to `corral up`, whose flags set it. Use another name")
    if stored and bool(spec.kubernetes) != bool(stored.target.spec.kubernetes):
        return InvalidValue("kubernetes", "a deployment cannot move to or from Kubernetes. Add one with another name")
    if refusal := allowed.refusal(spec):
        error = InvalidValue(*refusal)
        error.code, error.message = "deployment_not_allowed", refusal[1]
        return error
    return None


def put(tx: Transaction, name: str, spec: DeploymentSpec, own: DeploymentRights, actor: str) -> Job | None:
    """None if it already has that spec."""
    check_slug(name)
    stored = deployments.get(tx, name)
    if stored and stored.target.spec == spec and not stored.is_removing:
        return None
    if error := problem(spec, stored, rights(tx, own)):
        raise error
    if stored is None and len(deployments.routings(tx)) >= MAX_DEPLOYMENTS:
        raise InvalidValue("name", f"a fleet may have at most {MAX_DEPLOYMENTS} deployments")
    return declare(tx, name, spec, stored.source if stored else API_SOURCE, actor)


def declare(tx: Transaction, name: str, spec: DeploymentSpec, source: str, actor: str) -> Job:
    """The spec has been checked."""
    if deployments.get(tx, name) is None:
        deployment = Deployment(name, uuid.uuid4().hex, source, tx.now, Revision(1, spec, 1))
        return _roll_out(tx, deployment, spec, "created", actor)
    if removal := find_open_job(tx, name, UNDEPLOY):
        transitions.cancel(tx, UNDEPLOY, removal, "the deployment was declared again", actor, "superseded")
    return _roll_out(tx, replace(deployments.require(tx, name), source=source), spec, "changed", actor)


def restart(tx: Transaction, name: str, actor: str) -> Job:
    deployment = _require_staying(tx, name)
    return _roll_out(tx, deployment, deployment.target.spec, "restarted", actor, restarts=True)


def previous_revision(tx: Transaction, deployment: Deployment) -> Revision | None:
    """A rollback's default: the stable revision during a rollout, and otherwise the last other spec that served."""
    if deployment.phase:
        return deployment.stable
    served = (one.revision for one in deployments.history(tx, deployment.name) if one.outcome == "succeeded")
    return next((one for one in served if one.spec != deployment.target.spec), None)


def roll_back(tx: Transaction, name: str, number: int | None, own: DeploymentRights, actor: str) -> Job:
    deployment = _require_staying(tx, name)
    history = deployments.history(tx, name)
    if number is not None:
        earlier = next((one.revision for one in history if one.revision.number == number), None)
        if earlier is None:
            kept = f"{history[-1].revision.number} to {history[0].revision.number}"
            raise NotFound(
                f"{name} has no revision {number}. It has {kept}", code="revision_not_found", param="revision"
            )
    elif (earlier := previous_revision(tx, deployment)) is None:
        raise Conflict(f"{name} has no earlier revision that served with another spec", code="nothing_to_roll_back")
    if deployment.driver != "up" and (error := problem(earlier.spec, deployment, rights(tx, own))):
        raise error
    has_served = any(one.revision.number == earlier.number and one.outcome == "succeeded" for one in history)
    spec, current = earlier.spec, deployment.target.spec
    # The numbers follow today's load, unless they are all that is being undone.
    if not spec.has_same_replicas_as(current):
        for role in spec.by_role.keys() & current.by_role.keys():
            spec = spec.with_replicas(role, current.by_role[role].replicas)
    return _roll_out(tx, deployment, spec, f"rolled back to revision {earlier.number}", actor, canary=not has_served)


def scale(tx: Transaction, name: str, wanted: Scale, actor: str) -> Job:
    """It changes the current revision in place, and outlasts a rollout that fails."""
    deployment = _require_staying(tx, name)
    role, roles = wanted.role or "regular", deployment.target.spec.by_role
    if role not in roles:
        advice = "has no roles, so leave role out" if "regular" in roles else f"needs one of {', '.join(roles)}"
        raise InvalidValue("role", f"{name} {advice}")

    def scaled(revision: Revision) -> Revision:
        revision = replace(revision, spec=revision.spec.with_replicas(role, wanted.replicas))
        deployments.update_revision(tx, name, revision)
        return revision

    target, stable = scaled(deployment.target), deployment.stable and scaled(deployment.stable)
    changed = replace(deployment, target=target, stable=stable, scaled=deployment.wanted, rollback_reason=None)
    job = _start_scaling(tx, changed, actor)
    counts = f"{describe_replicas(wanted.replicas)} {_noun(role)}, from {describe_replicas(roles[role].replicas)}"
    events.record(tx, "deployment.scaled", f"{name} was scaled to {counts}", actor=actor, job_id=job.id)
    return job


def autoscale(tx: Transaction, seen: Deployment, role: Role, count: int, reason: str) -> None:
    """Unless it has been changed since the autoscaler saw it."""
    deployment = deployments.get(tx, seen.name)
    if deployment is None or deployment.is_removing or deployment.in_force.spec != seen.in_force.spec:
        return
    job = _start_scaling(tx, replace(deployment, scaled=deployment.scaled | {role: count}), events.SYSTEM)
    message = f"{seen.name} goes from {deployment.wanted[role]} to {count} {_noun(role)}: {reason}"
    events.record(tx, "deployment.autoscaled", message, job_id=job.id)


def remove(tx: Transaction, name: str, actor: str, *, force: bool = False) -> Job:
    for job in jobs.open_for_deployment(tx, deployments.require(tx, name).name):
        if job.workflow != UNDEPLOY.name:
            transitions.cancel(tx, WORKFLOWS[job.workflow], job, "the deployment is being removed", actor, "superseded")
    deployment = deployments.require(tx, name)
    _save(tx, replace(deployment, is_removing=True, cuts_requests=force or deployment.cuts_requests))
    if removal := find_open_job(tx, name, UNDEPLOY):
        return removal
    job = transitions.enqueue(tx, UNDEPLOY, deployment.as_subject, {"actor": actor})
    message = f"The deployment {name} is being removed" + (" by force" if force else "")
    events.record(tx, "deployment.removing", message, actor=actor, job_id=job.id)
    return job


def forget(
    tx: Transaction, deployment: Deployment, actor: str, job_id: str | None = None, options: DrainOptions = _CUT
) -> None:
    """Any replicas that it still has are taken out of routing, and are not stopped."""
    for worker_id in deployments.state_of(tx, deployment).workers:
        commands.remove(tx, worker_id, options, 0, actor)
    for job in jobs.open_for_deployment(tx, deployment.name):
        if job.id != job_id:
            transitions.cancel(tx, WORKFLOWS[job.workflow], job, "the deployment was removed", actor, "subject_removed")
    deployments.delete(tx, deployment.name)
    events.record(tx, "deployment.removed", f"The deployment {deployment.name} was removed", actor=actor, job_id=job_id)


def _roll_out(
    tx: Transaction,
    deployment: Deployment,
    spec: DeploymentSpec,
    cause: str,
    actor: str,
    *,
    restarts: bool = False,
    canary: bool = True,
) -> Job:
    name, stable = deployment.name, deployment.stable or _if_serving(tx, deployment)
    number = max((one.revision.number for one in deployments.history(tx, name)), default=0) + 1
    # They have the same spec during a restart, which an edit goes on with and a rollback undoes.
    running = [] if restarts else filter(None, (deployment.target, stable) if canary else (stable, deployment.target))
    same = next((one for one in running if one.spec.has_same_replicas_as(spec)), None)
    target = Revision(number, spec, same.template, same.models) if same else Revision(number, spec, number)
    has_replicas = all(most_replicas(one.replicas) for role, one in spec.by_role.items() if role != "encode")
    needs_trial = stable is not None and has_replicas and target.template not in deployment.promoted
    promoted = deployment.promoted if needs_trial else tuple({*deployment.promoted, target.template})
    params = {"revision": number, "actor": actor, "canary": canary}
    job = transitions.enqueue(tx, ROLL_OUT, replace(deployment, target=target).as_subject, params)
    changed = replace(
        deployment,
        target=target,
        stable=stable,
        promoted=promoted,
        phase="surge" if needs_trial else "replace",
        rollout_job_id=job.id,
        scaled=deployment.wanted if stable else {},
        failures=(),
        rollback_reason=None,
    )
    _save(tx, changed)
    if deployment.rollout_job_id:
        deployments.update_revision(tx, name, deployment.target, "superseded")
        earlier = jobs.require(tx, deployment.rollout_job_id)
        transitions.cancel(tx, ROLL_OUT, earlier, f"superseded by revision {number}", actor, "superseded")
    deployments.add_revision(tx, changed, RevisionRecord(target, tx.now, actor, cause, job.id))
    message = f"The deployment {name} was {cause}, as revision {number}"
    events.record(tx, "deployment.configured", message, actor=actor, job_id=job.id)
    return job


def _if_serving(tx: Transaction, deployment: Deployment) -> Revision | None:
    """A first revision that serves must be protected from the next, even if its own rollout has not succeeded."""
    state, target = deployments.state_of(tx, deployment), deployment.target
    roles = [role for role in target.spec.by_role if role != "encode"]
    return target if all(state.count_ready(role, target.template) for role in roles) else None


def _start_scaling(tx: Transaction, deployment: Deployment, actor: str) -> Job:
    """A job that is still waiting takes on the new number."""
    _save(tx, deployment)
    open_job = find_open_job(tx, deployment.name, SCALE)
    return open_job or transitions.enqueue(tx, SCALE, deployment.as_subject, {"actor": actor})


def _save(tx: Transaction, deployment: Deployment) -> None:
    deployments.save(tx, deployment)
    tx.bump_revision()  # which wakes its controller


def find_open_job(tx: Transaction, name: str, workflow: Workflow) -> Job | None:
    return next((job for job in jobs.open_for_deployment(tx, name) if job.workflow == workflow.name), None)


def _require_staying(tx: Transaction, name: str) -> Deployment:
    if (deployment := deployments.require(tx, name)).is_removing:
        raise Conflict(f"{name} is being removed. To keep it, cancel that job", code="invalid_transition")
    return deployment


def _noun(role: Role) -> str:
    return "replica(s)" if role == "regular" else f"{role} replica(s)"
