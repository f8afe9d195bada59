"""Workers as the API shows them."""

from datetime import datetime
from typing import Literal

from msgspec import Struct
from msgspec.structs import asdict

from corral.admin.views import moment
from corral.domain import sources
from corral.domain.address import ConnectionMode
from corral.domain.checks import FailureCode
from corral.domain.jobs import Job, JobState
from corral.domain.specs import HealthSpec, ModelSpec, Role
from corral.domain.traffic import TotalTraffic
from corral.domain.workers import Circuit, Status, Worker
from corral.fleet.commands import Accepted
from corral.store import routers
from corral.store.database import Transaction

_SMG_JOB_TYPES = {"register": "AddWorker", "remove": "RemoveWorker", "drain": "DrainWorker"}
_SMG_JOB_STATUSES: dict[JobState, str] = {
    "queued": "pending",
    "running": "processing",
    "waiting": "processing",
}


class FailedCheckInfo(Struct):
    reason: str
    since: datetime
    model: str
    check: str
    code: FailureCode
    prompt: str
    expected: str
    got: str


class DrainInfo(Struct):
    reason: str | None
    #: These are None for a drain that an early version of Corral began.
    by: str | None
    since: datetime | None


class OpenRequestInfo(Struct):
    id: str
    caller: str
    age_secs: int
    router: str


class WorkerInfo(Struct):
    id: str
    url: str
    resolved_url: str | None
    status: Status
    is_healthy: bool
    last_error: str | None
    model_id: str | None
    models: list[ModelSpec]
    worker_type: Role
    pool: str
    connection_mode: ConnectionMode | None
    runtime_type: str
    engine_version: str | None
    device: str | None
    kernels: str | None
    dp_size: int | None
    labels: dict[str, str]
    priority: int
    cost: float
    capacity: int | None
    #: Set while routers keep to a capacity that they have learned.
    learned_capacity: int | None
    bootstrap_port: int | None
    kv_connector: str | None
    kv_engine_id: str | None
    health: HealthSpec
    has_api_key: bool
    load: int
    requests_total: int
    circuit: Circuit
    drain_reason: str | None
    #: Set while it is draining or drained.
    drain: DrainInfo | None
    source: str
    #: That of the fleet file which it came from.
    owner: str | None
    #: The name of the deployment whose replica it is.
    deployment: str | None
    created_at: datetime
    quarantine: FailedCheckInfo | None
    #: A check that it fails, though it stays in service.
    failing_check: FailedCheckInfo | None


class JobStatus(Struct):
    job_id: str
    job_type: str
    worker_url: str | None
    status: str
    message: str | None
    timestamp: int


class WorkerDetail(WorkerInfo):
    job_status: JobStatus | None = None
    drain_warning: str | None = None
    #: While it is draining, the oldest of the requests that the drain waits for.
    open_requests: list[OpenRequestInfo] = []


class WorkerStats(Struct):
    regular_count: int
    encode_count: int
    prefill_count: int
    decode_count: int


class WorkerList(Struct):
    workers: list[WorkerInfo]
    total: int
    stats: WorkerStats


class Acceptance(Struct):
    status: Literal["accepted"]
    worker_id: str
    job_id: str
    url: str
    location: str
    message: str
    warning: str | None


def acceptance_view(accepted: Accepted, *warnings: str | None) -> Acceptance:
    worker, job, warning = accepted.worker, accepted.job, ". ".join(filter(None, warnings)) or None
    message = f"Follow the {job.workflow} job at /jobs/{job.id}" + (f". Warning: {warning}" if warning else "")
    return Acceptance("accepted", worker.id, job.id, worker.spec.url, f"/workers/{worker.id}", message, warning)


def worker_view(worker: Worker, traffic: TotalTraffic) -> WorkerInfo:
    spec, facts = worker.spec, worker.facts
    templates = {model.id: model.chat_template for model in spec.models}
    served = [
        ModelSpec(m.id, m.aliases, m.context_length, m.tokenizer_path, templates.get(m.id)) for m in worker.models
    ]
    failing = worker.failing_check
    failed = FailedCheckInfo(since=moment(failing.since), **asdict(failing.failure)) if failing else None
    return WorkerInfo(
        id=worker.id,
        url=spec.url,
        resolved_url=facts.url if facts else None,
        status=worker.status,
        is_healthy=worker.status == "ready",
        last_error=worker.last_error or traffic.error,
        model_id=next(iter(worker.model_ids), None),
        models=served or list(spec.models),
        worker_type=spec.worker_type,
        pool=spec.pool,
        connection_mode=worker.endpoint.address.mode or spec.connection_mode,
        runtime_type=facts.runtime_type if facts else spec.runtime_type,
        engine_version=facts.version if facts else None,
        device=facts.device if facts else None,
        kernels=facts.kernels if facts else None,
        dp_size=facts.dp_size if facts else None,
        labels=spec.labels,
        priority=spec.priority,
        cost=spec.cost,
        capacity=spec.capacity,
        learned_capacity=traffic.learned_capacity,
        bootstrap_port=worker.bootstrap_port,
        kv_connector=spec.kv_connector,
        kv_engine_id=spec.kv_engine_id,
        health=spec.health,
        has_api_key=worker.api_key is not None or worker.key_lost,
        load=traffic.in_flight,
        requests_total=traffic.requests_total,
        circuit=traffic.circuit,
        drain_reason=worker.drain_reason,
        drain=_drain_view(worker) if worker.is_out_of_service else None,
        source=sources.kind_of(worker.source),
        owner=sources.owner_of(worker.source),
        deployment=worker.replica_of.deployment if worker.replica_of else None,
        created_at=moment(worker.created_at),
        quarantine=failed if worker.quarantine else None,
        failing_check=None if worker.quarantine else failed,
    )


def _drain_view(worker: Worker) -> DrainInfo:
    by = worker.drain_owner.actor if worker.drain_owner else None
    return DrainInfo(worker.drain_reason, by, moment(worker.drained_since))


def open_requests(tx: Transaction, worker: Worker) -> list[OpenRequestInfo]:
    found = [
        OpenRequestInfo(one.id, one.caller, max(int(tx.now - one.started_at), 0), router.address)
        for router in (routers.blocking(tx, worker) if worker.lifecycle == "draining" else ())
        for one in router.requests
    ]
    return sorted(found, key=lambda one: -one.age_secs)


def job_status_view(job: Job) -> JobStatus:
    return JobStatus(
        job_id=job.id,
        job_type=_SMG_JOB_TYPES.get(job.workflow, "UpdateWorker"),
        worker_url=job.worker_url,
        status=_SMG_JOB_STATUSES.get(job.state, job.state),
        message=job.error or job.waiting_for,
        timestamp=int(job.finished_at or job.created_at),
    )
