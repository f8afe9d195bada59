"""Worker rows. Every change here makes a new snapshot."""

import uuid
from dataclasses import replace
from typing import Any, TypedDict, Unpack

import msgspec
import sqlalchemy as sa
from msgspec import UNSET, UnsetType

from corral.domain.address import parse_address
from corral.domain.checks import FailingCheck
from corral.domain.errors import NotFound
from corral.domain.specs import WorkerSpec
from corral.domain.workers import (
    INITIAL_LIFECYCLE,
    DrainOwner,
    Facts,
    ReplicaOf,
    StagedChange,
    Trigger,
    Worker,
    next_lifecycle,
)
from corral.store.database import Transaction
from corral.store.tables import workers

_GET = workers.select().where(workers.c.id == sa.bindparam("worker_id"))
_FIND = workers.select().where(workers.c.identity == sa.bindparam("identity"))
_LIFECYCLE = sa.select(workers.c.lifecycle).where(workers.c.id == sa.bindparam("worker_id"))
_INSERT = workers.insert().returning(workers)
_UPDATE = workers.update().where(workers.c.id == sa.bindparam("worker_id")).returning(workers)


class Fields(TypedDict, total=False):
    spec: WorkerSpec
    source: str
    api_key: str | None
    api_key_env: str | None
    generation: int
    job_error: str | None
    drain_reason: str | None
    drain_revision: int | None
    cut: bool
    facts: Facts
    health_error: str | None
    drain_owner: DrainOwner | None
    staged: None
    failing_check: FailingCheck | None
    replica_of: ReplicaOf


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
        "lifecycle": INITIAL_LIFECYCLE,
        "cut": False,
        "past_requests": 0,
    }
    return from_row(tx, tx.execute(_INSERT, values).one())


def update(tx: Transaction, worker_id: str, **fields: Unpack[Fields]) -> Worker:
    return _write(tx, worker_id, **fields)


def transition(tx: Transaction, worker_id: str, trigger: Trigger, **fields: Unpack[Fields]) -> Worker:
    """An update that also changes the lifecycle. Nothing else does."""
    if (current := tx.execute(_LIFECYCLE, {"worker_id": worker_id}).scalar()) is None:
        raise not_found(worker_id)
    return _write(tx, worker_id, lifecycle=next_lifecycle(current, trigger), **fields)


def stage(
    tx: Transaction,
    worker_id: str,
    spec_fields: dict[str, Any],
    api_key: str | UnsetType | None,
    api_key_env: str | None,
) -> Worker:
    """Store a change without putting it in force. An unset key is the one that was last asked for."""
    row = tx.execute(_GET, {"worker_id": worker_id}).one()
    latest = row.staged if row.staged and row.staged.is_open else row
    sealed_key = latest.sealed_key if api_key is UNSET else _sealed(tx, api_key)
    return _write(tx, worker_id, staged=StagedChange(msgspec.to_builtins(spec_fields), sealed_key, api_key_env))


def commit_staged(tx: Transaction, worker_id: str) -> None:
    row = tx.execute(_GET, {"worker_id": worker_id}).one()
    if (change := row.staged) and change.is_open:
        key = {"sealed_key": change.sealed_key, "api_key_env": change.api_key_env}
        _write(tx, worker_id, spec=_changed_spec(row.spec, change), **key, staged=None)


def set_staged_open(tx: Transaction, worker_id: str, *, is_open: bool) -> None:
    if change := tx.execute(_GET, {"worker_id": worker_id}).one().staged:
        _write(tx, worker_id, staged=msgspec.structs.replace(change, is_open=is_open))


def record_flush(tx: Transaction, worker_ids: list[str]) -> None:
    if worker_ids:
        flushed = workers.update().where(workers.c.id.in_(worker_ids))
        tx.execute(flushed.values(flushed_at=tx.now, revision=tx.bump_revision()))


def delete(tx: Transaction, worker_id: str) -> None:
    tx.bump_revision()
    tx.execute(workers.delete().where(workers.c.id == worker_id))


def from_row(tx: Transaction, row: sa.Row[*tuple[Any, ...]]) -> Worker:
    api_key, key_lost = _unsealed(tx, row.sealed_key)
    worker = Worker(
        id=row.id,
        source=row.source,
        created_at=row.created_at,
        spec=row.spec,
        api_key=api_key,
        key_lost=key_lost,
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
        drain_owner=row.drain_owner,
        failing_check=row.failing_check,
        replica_of=row.replica_of,
    )
    if not ((change := row.staged) and change.is_open):
        return worker
    api_key, key_lost = _unsealed(tx, change.sealed_key)
    spec = _changed_spec(row.spec, change)
    staged = replace(worker, spec=spec, api_key=api_key, key_lost=key_lost, api_key_env=change.api_key_env)
    return replace(worker, staged=staged)


def _write(tx: Transaction, worker_id: str, **values: Any) -> Worker:
    if "api_key" in values:
        values["sealed_key"] = _sealed(tx, values.pop("api_key"))
    row = tx.execute(_UPDATE, {**values, "worker_id": worker_id, "revision": tx.bump_revision()}).first()
    if row is None:  # a runner that was stopped for long may come back to a worker that is gone
        raise not_found(worker_id)
    return from_row(tx, row)


def _changed_spec(spec: WorkerSpec, change: StagedChange) -> WorkerSpec:
    return msgspec.convert(msgspec.to_builtins(spec) | change.fields, WorkerSpec)


def _unsealed(tx: Transaction, sealed_key: str | None) -> tuple[str | None, bool]:
    """The key, and whether there is one that cannot be decrypted."""
    api_key = tx.sealer.unseal(sealed_key) if sealed_key else None
    return api_key, sealed_key is not None and api_key is None


def _sealed(tx: Transaction, api_key: str | None) -> str | None:
    return tx.sealer.seal(api_key) if api_key else None
