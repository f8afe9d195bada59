"""The steps of a deployment's jobs. They move it from phase to phase, and its controller starts and stops replicas."""

from corral.domain.canary import Comparison
from corral.domain.deployment_status import DeploymentState
from corral.fleet import deployment_commands
from corral.jobs.workflow import Done, Fail, Outcome, Skip, Wait
from corral.store import deployments, job_items, rollouts, routers
from corral.store.database import Transaction
from corral.workflows.steps.base import DeploymentContext, sql_step

_POLL_SECS = 0.5
_COMPARISON = "comparison"
# Once a revision has passed as a canary, one crash does not undo it.
_MAX_FAILURES = 3


@sql_step
def start_canary(tx: Transaction, context: DeploymentContext) -> Outcome:
    """Start one replica of each role on the new revision, and wait until they have passed their checks."""
    state = _state(tx, context)
    deployment = state.deployment
    if not deployment.has_canary:
        return Skip()
    if failure := _canary_failure(state):
        return _abort(tx, state, failure)
    if not all(state.count_ready(role, deployment.target.template) for role in state.canary_roles):
        return Wait(_POLL_SECS, state.progress, "replicas_starting")
    return Done({"replicas": [one.name for one in state.of(template=deployment.target.template)]})


@sql_step
def watch_canary(tx: Transaction, context: DeploymentContext) -> Outcome:
    """Give it a share of the requests, and compare its errors and latency with the old revision's."""
    state = _state(tx, context)
    deployment, limits = state.deployment, state.deployment.target.spec.rollout.canary
    if not (deployment.has_canary and limits.is_on and context.job.params["canary"]):
        return Skip()
    if deployment.phase == "surge":
        rollouts.begin_canary(tx, deployment)
    comparison = _compare(tx, context, state)
    left = comparison.secs_left(limits, tx.now)
    # Until the routers report, a short watch cannot tell failing requests from none.
    is_over = left <= 0 and routers.have_reported_since(tx, tx.now + left)
    if failure := comparison.fault(limits, tx.now, is_final=is_over) or _canary_failure(state):
        return _abort(tx, state, failure)
    if not is_over:
        counts = f"{comparison.new.requests} so far, {comparison.new.faults} failed"
        rest = f"{left:.0f} s left" if left > 0 else "waiting for the routers' reports"
        return Wait(_POLL_SECS, f"it gets {limits.percent:g}% of the requests: {counts}; {rest}", "watching")
    return Done({"new": comparison.new.shown, "old": comparison.old.shown})


@sql_step
def replace_replicas(tx: Transaction, context: DeploymentContext) -> Outcome:
    """Start the other replicas, and drain and stop the old ones as the new ones become ready."""
    state = _state(tx, context)
    if state.deployment.has_canary:
        rollouts.promote(tx, state.deployment)
        state = _state(tx, context)
    deployment, limits = state.deployment, state.deployment.target.spec.rollout.canary
    is_watched = deployment.stable and context.job.params["canary"] and any(one.is_live for one in state.old)
    if is_watched and (fault := _compare(tx, context, state).fault(limits, tx.now, is_final=False)):
        return _abort(tx, state, fault, fails_requests=True)
    if state.has_all_replicas and not state.old:
        rollouts.complete(tx, deployment)
        return Done({"revision": deployment.target.number, "replicas": sum(deployment.wanted.values())})
    if failure := _replica_failure(state):
        return _abort(tx, state, failure)
    return Wait(_POLL_SECS, state.progress, "replicas_starting")


@sql_step
def await_rollback(tx: Transaction, context: DeploymentContext) -> Outcome:
    """Wait until the replicas of the failed revision have stopped."""
    state = _state(tx, context)
    deployment = state.deployment
    if deployment.stable is None or deployment.phase or deployment.is_removing:
        return Skip()
    if state.old and state.has_controller and not state.obstacle(deployment.target.template):
        return Wait(_POLL_SECS, f"going back to revision {deployment.target.number}: {state.progress}", "rolling_back")
    return Done({"revision": deployment.target.number})


@sql_step
def await_replicas(tx: Transaction, context: DeploymentContext) -> Outcome:
    """Wait until the new replicas are ready, and the extra ones have been drained and stopped."""
    state = _state(tx, context)
    if state.is_settled:
        return Done({"replicas": len(state.replicas)})
    if obstacle := state.obstacle(state.deployment.in_force.template):
        return Fail(f"Corral goes on trying, but {obstacle}", "replica_failed")
    return Wait(_POLL_SECS, state.progress, "replicas_starting")


@sql_step
def delete_deployment(tx: Transaction, context: DeploymentContext) -> Outcome:
    """Wait until every replica has been drained and stopped, then forget the deployment."""
    state = _state(tx, context)
    # The replicas of `corral up` end with it.
    is_abandoned = not state.has_controller and (state.deployment.cuts_requests or state.deployment.driver == "up")
    if state.replicas and not is_abandoned:
        return Wait(_POLL_SECS, state.progress, "replicas_stopping")
    deployment_commands.forget(tx, state.deployment, context.job.params["actor"], context.job.id)
    return Done({"not_stopped": [one.name for one in state.replicas]} if state.replicas else None)


def _state(tx: Transaction, context: DeploymentContext) -> DeploymentState:
    return deployments.state_of(tx, deployments.require(tx, context.subject.name))


def _abort(tx: Transaction, state: DeploymentState, reason: str, *, fails_requests: bool = False) -> Fail:
    code = "rolled_back" if state.deployment.stable else "replica_failed"
    return Fail(rollouts.abort(tx, state.deployment, reason, fails_requests=fails_requests), code)


def _canary_failure(state: DeploymentState) -> str | None:
    template = state.deployment.target.template
    if state.deployment.target.spec.by_role.keys() - {"encode", *state.canary_roles}:
        return "it was scaled to 0 before its canary had passed"
    for replica in state.of(template=template):
        if state.status_of(replica) == "not_ready":
            return f"{replica.name} is not ready: {state.note_of(replica)}"
    failures = (one.reason for one in state.deployment.failures if one.template == template)
    return next(failures, None) or state.obstacle(template)


def _replica_failure(state: DeploymentState) -> str | None:
    deployment, template = state.deployment, state.deployment.target.template
    for failure in deployment.failures:
        is_enough = failure.count >= _MAX_FAILURES if deployment.stable else failure.failed_starts > 0
        if failure.template == template and is_enough:
            return failure.reason
    return state.obstacle(template)


def _compare(tx: Transaction, context: DeploymentContext, state: DeploymentState) -> Comparison:
    (comparison,) = job_items.read(tx, context.job.id, _COMPARISON, Comparison) or [Comparison(tx.now)]
    template = state.deployment.target.template
    is_new = {one.worker_id: one.template == template for one in state.replicas if one.worker_id}
    comparison.add(routers.traffic_of(tx, is_new), {worker_id for worker_id in is_new if is_new[worker_id]}, tx.now)
    job_items.replace(tx, context.job.id, _COMPARISON, [comparison])
    return comparison
