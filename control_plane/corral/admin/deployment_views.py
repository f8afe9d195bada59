"""Deployments as the API shows them."""

from datetime import datetime
from typing import Any

from msgspec import Struct
from msgspec.structs import asdict

from corral.admin.views import moment
from corral.domain import sources
from corral.domain.deployment_specs import Autoscaling, as_document
from corral.domain.deployment_status import DeploymentState, ReplicaStatus, Status
from corral.domain.deployments import DriverName, Phase, Replica, RevisionOutcome, RevisionRecord
from corral.domain.snapshot import Snapshot
from corral.domain.specs import Role
from corral.store import deployment_load, deployments, jobs, replicas, snapshots
from corral.store.database import Transaction


class ReplicaInfo(Struct):
    name: str
    role: Role
    #: The one that it was started from. A later revision that changed only numbers did not restart it.
    revision: int
    status: ReplicaStatus
    #: What it waits for, or why it ended.
    reason: str | None
    worker_id: str | None
    url: str | None
    #: These two are set for a local process. A pod has the replica's name.
    pid: int | None
    gpus: list[str]
    created_at: datetime
    ended_at: datetime | None


class RoleInfo(Struct):
    wanted: int
    ready: int
    #: Set if it is autoscaled.
    min: int | None
    max: int | None


class RolloutInfo(Struct):
    job_id: str
    phase: Phase
    #: The one that it goes back to, if it fails.
    from_revision: int | None
    #: The ready replicas of the new revision, and all that the others still have.
    new_ready: int
    old: int
    waiting_for: str | None


class DeploymentInfo(Struct):
    name: str
    #: During a rollout, the new one.
    revision: int
    status: Status
    wanted: int
    ready: int
    #: What an operator should know. None while it is as declared.
    reason: str | None
    replicas: list[ReplicaInfo]
    roles: dict[Role, RoleInfo]
    rollout: RolloutInfo | None
    models: list[str]
    driver: DriverName
    spec: dict[str, Any]
    source: str
    owner: str | None
    created_at: datetime


class RevisionInfo(Struct):
    number: int
    at: datetime
    actor: str
    cause: str
    outcome: RevisionOutcome
    error: str | None
    job_id: str
    spec: dict[str, Any]


class DeploymentDetail(DeploymentInfo):
    #: Both newest first.
    revisions: list[RevisionInfo]
    ended_replicas: list[ReplicaInfo]


class LoadInfo(Struct):
    at: datetime
    role: Role
    #: In replicas that are fully used, over the 90 s before.
    work: float
    #: The requests in routers' queues.
    waiting: int
    wanted: int
    ready: int


def deployment_views(tx: Transaction, known: Snapshot) -> list[DeploymentInfo]:
    workers = snapshots.load(tx, known).workers
    return [_view(tx, deployments.state_of(tx, one, workers)) for one in deployments.every(tx).values()]


def deployment_detail(tx: Transaction, name: str) -> DeploymentDetail:
    state = deployments.state_of(tx, deployments.require(tx, name))
    return DeploymentDetail(
        **asdict(_view(tx, state)),
        revisions=list(map(_revision_view, deployments.history(tx, name))),
        ended_replicas=[_replica_view(state, one) for one in replicas.ended(tx, name)],
    )


def load_views(tx: Transaction, name: str, secs: float) -> list[LoadInfo]:
    points = deployment_load.since(tx, deployments.require(tx, name).name, secs)
    return [
        LoadInfo(moment(p.slot * deployment_load.SLOT_SECS), p.role, p.work, p.waiting, p.wanted, p.ready)
        for p in points
    ]


def _view(tx: Transaction, state: DeploymentState) -> DeploymentInfo:
    deployment, roles = state.deployment, {}
    for role, wanted in deployment.wanted.items():
        limits = deployment.in_force.spec.by_role[role].replicas
        bounds = (limits.min, limits.max) if isinstance(limits, Autoscaling) else (None, None)
        roles[role] = RoleInfo(wanted, state.count_ready(role), *bounds)
    return DeploymentInfo(
        name=deployment.name,
        revision=deployment.target.number,
        status=state.status,
        wanted=sum(deployment.wanted.values()),
        ready=state.count_ready(),
        reason=state.reason,
        replicas=[_replica_view(state, one) for one in state.replicas],
        roles=roles,
        rollout=_rollout_view(tx, state),
        models=list(deployment.in_force.expected_models),
        driver=deployment.driver,
        spec=as_document(deployment.target.spec),
        source=sources.kind_of(deployment.source),
        owner=sources.owner_of(deployment.source),
        created_at=moment(deployment.created_at),
    )


def _rollout_view(tx: Transaction, state: DeploymentState) -> RolloutInfo | None:
    deployment = state.deployment
    if not (deployment.phase and deployment.rollout_job_id):
        return None
    job, stable = jobs.require(tx, deployment.rollout_job_id), deployment.stable
    new_ready = state.count_ready(template=deployment.target.template)
    return RolloutInfo(
        job.id, deployment.phase, stable.number if stable else None, new_ready, len(state.old), job.waiting_for
    )


def _replica_view(state: DeploymentState, replica: Replica) -> ReplicaInfo:
    return ReplicaInfo(
        name=replica.name,
        role=replica.role,
        revision=replica.template,
        status=state.status_of(replica),
        reason=state.note_of(replica),
        worker_id=replica.worker_id,
        url=replica.url,
        pid=replica.pid,
        gpus=list(replica.gpus),
        created_at=moment(replica.created_at),
        ended_at=moment(replica.ended_at),
    )


def _revision_view(record: RevisionRecord) -> RevisionInfo:
    revision, said = record.revision, (record.actor, record.cause, record.outcome, record.error)
    return RevisionInfo(revision.number, moment(record.at), *said, record.job_id, as_document(revision.spec))
