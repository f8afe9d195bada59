"""A worker as hooks are told of it. The fields are named as in the REST API."""

from typing import Self

from msgspec import Struct

from corral.domain.specs import ModelSpec, Role
from corral.domain.workers import Status, Worker


class WorkerSummary(Struct, frozen=True):
    id: str
    url: str
    status: Status
    worker_type: Role
    pool: str
    labels: dict[str, str]
    model_id: str | None
    models: list[ModelSpec]
    runtime_type: str
    engine_version: str | None

    @classmethod
    def of(cls, worker: Worker) -> Self:
        spec, facts = worker.spec, worker.facts
        return cls(
            id=worker.id,
            url=spec.url,
            status=worker.status,
            worker_type=spec.worker_type,
            pool=spec.pool,
            labels=spec.labels,
            model_id=next(iter(worker.model_ids), None),
            models=[ModelSpec(model_id) for model_id in worker.model_ids],
            runtime_type=facts.runtime_type if facts else spec.runtime_type,
            engine_version=facts.version if facts else None,
        )
