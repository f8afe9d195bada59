"""One round for all of a driver's deployments, in one transaction. It gives what the driver must then do."""

import re
import secrets
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from functools import cache

from msgspec.structs import replace

from corral.controllers.deployments.replicas import ReplicaTracker, Timeouts
from corral.domain import replica_plan
from corral.domain.deployment_status import DeploymentState
from corral.domain.deployments import Deployment, DriverName, Replica, Revision
from corral.domain.snapshot import Snapshot
from corral.domain.specs import Role
from corral.drivers.base import Launch, Observation
from corral.store import declarations, deployments, replicas, routers, snapshots
from corral.store.database import Transaction

# Small enough that other writers never wait long, and that a round stays short.
_MAX_STARTS = 50


@dataclass(frozen=True)
class Sighting:
    driver: DriverName
    #: The uids of the deployments that the driver was asked about.
    uids: Collection[str]
    observation: Observation
    #: By replica: fresh copies of logs, and why the last try to start or stop it failed.
    logs: Mapping[str, str | None]
    notes: Mapping[str, str]


@dataclass
class Orders:
    start: list[Launch] = field(default_factory=list)
    stop: list[str] = field(default_factory=list)


def reconcile(tx: Transaction, known: Snapshot, sighting: Sighting, timeouts: Timeouts) -> Orders:
    replicas.put_logs(tx, sighting.logs)
    snapshot, orders, strays = snapshots.load(tx, known), Orders(), set(sighting.observation.instances)
    secret_variables = cache(lambda: _secret_variables(tx, snapshot))
    for stored in deployments.every(tx).values():
        if stored.driver != sighting.driver:
            continue
        state = deployments.state_of(tx, stored, snapshot.workers)
        strays -= {one.name for one in state.replicas}
        if stored.uid not in sighting.uids:
            continue
        if error := sighting.observation.errors.get(stored.name):
            state = DeploymentState(replace(stored, driver_error=error), state.replicas, state.workers)
        else:
            state = _converge(tx, state, sighting, timeouts)
            orders.stop += [one.name for one in state.replicas if _is_due_to_stop(tx, one, sighting)]
            for replica in state.replicas:
                if replica.state == "new" and (revision := state.deployment.revision_of(replica.template)):
                    orders.start.append(Launch(replica.name, stored, revision.spec, replica.role, secret_variables()))
        if state.deployment != stored or state.routing != snapshot.deployments.get(stored.name):
            deployments.save(tx, state.deployment)
    # A restore, or a process that had lost its lease, can leave an instance that no replica stands for.
    orders.stop += strays
    # Those that were refused before come last, so that they hold up no others.
    orders.start = sorted(orders.start, key=lambda one: one.name in sighting.notes)[:_MAX_STARTS]
    return orders


def _converge(tx: Transaction, state: DeploymentState, sighting: Sighting, timeouts: Timeouts) -> DeploymentState:
    tracker = ReplicaTracker(tx, state, timeouts)
    for replica in state.replicas:
        tracker.follow(replica, sighting.observation.instances.get(replica.name), sighting.notes.get(replica.name))
    state = tracker.state
    traffic = cache(lambda: routers.traffic_of(tx, [one.worker_id for one in state.replicas if one.worker_id]))

    def cache_worth(replica: Replica) -> float:
        reports = (one for (worker_id, _), one in traffic().items() if worker_id == replica.worker_id)
        return sum(one.activity.cache_hits.worth(tx.now) for one in reports)

    plan = replica_plan.plan(state, cache_worth, tx.now)
    for replica, reason in plan.retire:
        tracker.retire(replica, reason)
    for template, role in plan.add:
        tracker.add(Replica(_new_name(state.deployment, role), state.deployment.name, role, template, tx.now))
    state = tracker.state
    return DeploymentState(_tidied(state), state.replicas, state.workers)


def _tidied(state: DeploymentState) -> Deployment:
    """With the models that its replicas were found to serve, and without what concerns only those that are gone."""
    deployment = state.deployment

    def with_models(revision: Revision) -> Revision:
        workers = (state.worker_of(one) for one in state.of(template=revision.template) if state.is_ready(one))
        return next((replace(revision, models=tuple(one.model_ids)) for one in workers if one), revision)

    in_use = {one.template for one in state.replicas}
    return replace(
        deployment,
        target=with_models(deployment.target),
        stable=deployment.stable and with_models(deployment.stable),
        promoted=tuple(one for one in deployment.promoted if one in in_use or deployment.revision_of(one)),
        # With no replica wanted, the next request is to get a fresh try.
        failures=tuple(
            one
            for one in deployment.failures
            if deployment.revision_of(one.template) and (deployment.phase or deployment.wanted.get(one.role))
        ),
        driver_error=None,
    )


def _is_due_to_stop(tx: Transaction, replica: Replica, sighting: Sighting) -> bool:
    """Its log is copied first, since a pod's goes with it."""
    if replica.state != "stopping" or replica.name not in sighting.observation.instances:
        return False
    return not replicas.read_log(tx, replica.deployment, replica.name)[1]


def _new_name(deployment: Deployment, role: Role) -> str:
    """It is valid for a pod."""
    stem = re.sub(r"[^a-z0-9]+", "-", deployment.name.lower())[:44].rstrip("-")
    return "-".join([stem, *([] if role == "regular" else [role]), secrets.token_hex(4)])


def _secret_variables(tx: Transaction, snapshot: Snapshot) -> set[str]:
    of_workers = (one.api_key_env for worker in snapshot.workers.values() for one in (worker, worker.desired))
    return {*declarations.all_secrets(tx), *filter(None, of_workers)}
