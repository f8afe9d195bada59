"""Every value that is sealed under the secret key: finding them, and moving them off the fallback key.

Stored responses cannot be resealed, since that takes their caller's key. Sessions do not use the secret key.
"""

from collections import Counter
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import sqlalchemy as sa
from msgspec.structs import replace

from corral.store.database import Transaction
from corral.store.tables import job_items, secrets, workers


class SealedValue(NamedTuple):
    kind: str
    sealed: str
    #: Stores another sealed text in its place.
    overwrite: Callable[[str], None]


class Counts(NamedTuple):
    """Of the values that the secret key alone does not open, by kind."""

    under_fallback: dict[str, int]
    unreadable: dict[str, int]


def count(tx: Transaction) -> Counts:
    under_fallback, unreadable = Counter[str](), Counter[str]()
    for value in _under_other_keys(tx):
        (unreadable if tx.sealer.unseal(value.sealed) is None else under_fallback)[value.kind] += 1
    return Counts(dict(under_fallback), dict(unreadable))


def reseal(tx: Transaction, limit: int) -> int:
    """Returns how many it moved to the secret key. A value that neither key opens is left as it is."""
    moved = 0
    for value in _under_other_keys(tx):
        if (text := tx.sealer.unseal(value.sealed)) is not None:
            value.overwrite(tx.sealer.seal(text))
            if (moved := moved + 1) == limit:
                break
    return moved


def _under_other_keys(tx: Transaction) -> Iterator[SealedValue]:
    for find in (_engine_keys, _staged_keys, _hook_secrets, _keys_in_jobs):
        yield from (value for value in find(tx) if tx.sealer.key.unseal(value.sealed) is None)


def _engine_keys(tx: Transaction) -> Iterator[SealedValue]:
    def overwrite(worker_id: str, sealed: str) -> None:
        _update_worker(tx, worker_id, sealed_key=sealed)

    query = sa.select(workers.c.id, workers.c.sealed_key).where(workers.c.sealed_key.is_not(None))
    for row in tx.execute(query).all():
        yield SealedValue("engine_keys", row.sealed_key, partial(overwrite, row.id))


def _staged_keys(tx: Transaction) -> Iterator[SealedValue]:
    def overwrite(row: Any, sealed: str) -> None:
        _update_worker(tx, row.id, staged=replace(row.staged, sealed_key=sealed))

    for row in tx.execute(sa.select(workers.c.id, workers.c.staged).where(workers.c.staged.is_not(None))).all():
        if row.staged.sealed_key:
            yield SealedValue("staged_engine_keys", row.staged.sealed_key, partial(overwrite, row))


def _hook_secrets(tx: Transaction) -> Iterator[SealedValue]:
    def overwrite(name: str, sealed: str) -> None:
        tx.execute(secrets.update().where(secrets.c.name == name).values(sealed=sealed))

    for row in tx.execute(secrets.select()).all():
        yield SealedValue("hook_secrets", row.sealed, partial(overwrite, row.name))


def _keys_in_jobs(tx: Transaction) -> Iterator[SealedValue]:
    """Work items with a field `sealed_key`. Those of failed jobs count too, since a job can be retried."""

    def overwrite(row: Any, sealed: str) -> None:
        own = [column == getattr(row, column.name) for column in job_items.primary_key]
        tx.execute(job_items.update().where(*own).values(item=row.item | {"sealed_key": sealed}))

    mentions_one = sa.type_coerce(job_items.c.item, sa.Text).contains('"sealed_key"', autoescape=True)
    for row in tx.execute(job_items.select().where(mentions_one)).all():
        if isinstance(row.item, dict) and row.item.get("sealed_key"):
            yield SealedValue("engine_keys_in_jobs", row.item["sealed_key"], partial(overwrite, row))


def _update_worker(tx: Transaction, worker_id: str, **values: Any) -> None:
    # A new revision, so that a process without the fallback key reads the row again.
    tx.execute(workers.update().where(workers.c.id == worker_id).values(**values, revision=tx.bump_revision()))
