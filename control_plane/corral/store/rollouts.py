"""The changes of a deployment from one phase of a rollout to the next. Its controller then makes the replicas match."""

from msgspec.structs import replace

from corral.domain.deployments import Deployment
from corral.store import deployments, events
from corral.store.database import Transaction


def begin_canary(tx: Transaction, deployment: Deployment) -> None:
    deployments.save(tx, replace(deployment, phase="canary"))


def promote(tx: Transaction, deployment: Deployment) -> None:
    promoted = (*deployment.promoted, deployment.target.template)
    deployments.save(tx, replace(deployment, phase="replace", promoted=promoted))
    message = f"Revision {deployment.target.number} of {deployment.name} now replaces the old replicas"
    events.record(tx, "deployment.promoted", message, job_id=deployment.rollout_job_id)


def complete(tx: Transaction, deployment: Deployment) -> None:
    target = deployment.target
    deployments.save(
        tx, replace(deployment, stable=target, promoted=(target.template,), phase=None, rollout_job_id=None)
    )
    deployments.update_revision(tx, deployment.name, target, "succeeded")
    message = f"Revision {target.number} of {deployment.name} is rolled out"
    events.record(tx, "deployment.rolled_out", message, job_id=deployment.rollout_job_id)


def abort(tx: Transaction, deployment: Deployment, reason: str, *, fails_requests: bool = False) -> str:
    """Go back to the stable revision. With none, the controller goes on trying this one. Gives the outcome in words."""
    target, stable, job_id = deployment.target, deployment.stable, deployment.rollout_job_id
    ended = replace(deployment, phase=None, rollout_job_id=None)
    if stable is None:
        deployments.save(tx, ended)
        deployments.update_revision(tx, deployment.name, target, "failed", reason)
        return f"revision {target.number} has no earlier one to go back to, so Corral goes on trying it: {reason}"
    outcome = f"revision {target.number} was rolled back to revision {stable.number}: {reason}"
    # Its replicas go on serving until they are replaced, unless it is their answers that are at fault.
    rejected = target.template if fails_requests and target.template != stable.template else None
    promoted = tuple(template for template in deployment.promoted if template != rejected)
    deployments.save(tx, replace(ended, target=stable, promoted=promoted, rollback_reason=outcome))
    deployments.update_revision(tx, deployment.name, target, "rolled_back", reason)
    events.record(tx, "deployment.rolled_back", f"{deployment.name}: {outcome}", job_id=job_id)
    return outcome
