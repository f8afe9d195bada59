"""Worker rows. Every change here makes a new snapshot."""

import uuid
from typing import Any, TypedDict, Unpack

import sqlalchemy as sa

from corral.domain.address import parse_address
from corral.domain.errors import NotFound
from corral.domain.specs import WorkerSpec
from corral.domain.workers import Facts, Lifecycle, Worker
from corral.store.database import Transaction
from corral.store.tables import workers

_GET = workers.select().where(workers.c.id == sa.bindparam("worker_id"))
_FIND = workers.select().where(workers.c.identity == sa.bindparam("identity"))
_INSERT = workers.insert().returning(workers)
_UPDATE = workers.update().where(workers.c.id == sa.bindparam("worker_id")).returning(workers)


class Fields(TypedDict, total=False):
    spec: WorkerSpec
    source: str
    api_key: str | None
    api_key_env: str | None
    generation: int
    lifecycle: Lifecycle
    job_error: str | None
    drain_reason: str | None
    drain_revision: int | None
    cut: bool
    facts: Facts
    health_error: str | None


def get(tx: Transaction, worker_id: str) -> Worker | None:
    row = tx.execute(_GET, {"worker_id": worker_id}).first()
    return from_row(tx, row) if row else None


def get_many(tx: Transaction, worker_ids: list[str]) -> list[Worker]:
    """Those that still exist, in the order given."""
    found = {row.id: row for row in tx.execute(workers.select().where(workers.c.id.in_(worker_ids)))}
    return [from_row(tx, found[worker_id]) for worker_id in worker_ids if worker_id in found]


def require(tx: Transaction, worker_id: str) -> Worker:
    worker = get(tx, worker_id)
    if worker is None:
        raise not_found(worker_id)
    return worker


def not_found(worker_id: str) -> NotFound:
    return NotFound(f"No worker has the id {worker_id}", code="worker_not_found")


def find_by_url(tx: Transaction, url: str) -> Worker | None:
    row = tx.execute(_FIND, {"identity": parse_address(url).identity}).first()
    return from_row(tx, row) if row else None


def insert(
    tx: Transaction, spec: WorkerSpec, api_key: str | None, source: str, api_key_env: str | None = None
) -> Worker:
    values = {
        "id": str(uuid.uuid4()),
        "identity": parse_address(spec.url).identity,
        "source": source,
        "created_at": tx.now,
        "revision": tx.bump_revision(),
        "spec": spec,
        "sealed_key": _sealed(tx, api_key),
        "api_key_env": api_key_env,
        "generation": 1,
        "lifecycle": "pending",
        "cut": False,
        "past_requests": 0,
    }
    return from_row(tx, tx.execute(_INSERT, values).one())


def update(tx: Transaction, worker_id: str, **fields: Unpack[Fields]) -> Worker:
    values: dict[str, Any] = {**fields, "worker_id": worker_id, "revision": tx.bump_revision()}
    if "api_key" in values:
        values["sealed_key"] = _sealed(tx, values.pop("api_key"))
    return from_row(tx, tx.execute(_UPDATE, values).one())


def note_flush(tx: Transaction, worker_ids: list[str]) -> None:
    if worker_ids:
        flushed = workers.update().where(workers.c.id.in_(worker_ids))
        tx.execute(flushed.values(flushed_at=tx.now, revision=tx.bump_revision()))


def delete(tx: Transaction, worker_id: str) -> None:
    tx.bump_revision()
    tx.execute(workers.delete().where(workers.c.id == worker_id))


def from_row(tx: Transaction, row: sa.Row[*tuple[Any, ...]]) -> Worker:
    api_key = tx.sealer.unseal(row.sealed_key) if row.sealed_key else None
    return Worker(
        id=row.id,
        source=row.source,
        created_at=row.created_at,
        spec=row.spec,
        api_key=api_key,
        key_lost=row.sealed_key is not None and api_key is None,
        api_key_env=row.api_key_env,
        generation=row.generation,
        lifecycle=row.lifecycle,
        job_error=row.job_error,
        drain_reason=row.drain_reason,
        drain_revision=row.drain_revision,
        cut=row.cut,
        facts=row.facts,
        health_error=row.health_error,
        flushed_at=row.flushed_at,
    )


def _sealed(tx: Transaction, api_key: str | None) -> str | None:
    return tx.sealer.seal(api_key) if api_key else None
