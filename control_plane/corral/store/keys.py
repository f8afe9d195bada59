"""Corral's own API keys, stored as hashes. Rows are never deleted, and each change makes a new snapshot."""

from dataclasses import asdict, fields

import sqlalchemy as sa

from corral.domain.keys import Key
from corral.store.database import Transaction
from corral.store.tables import api_keys

_SELECT = sa.select(*(api_keys.c[field.name] for field in fields(Key))).order_by(api_keys.c.created_at)
_CHANGED = _SELECT.where(api_keys.c.revision > sa.bindparam("since"))


def every(tx: Transaction) -> list[Key]:
    return [Key(*row) for row in tx.execute(_SELECT)]


def changed_since(tx: Transaction, revision: int) -> list[Key]:
    return [Key(*row) for row in tx.execute(_CHANGED, {"since": revision})]


def insert(tx: Transaction, key: Key) -> None:
    tx.execute(api_keys.insert().values(**asdict(key), revision=tx.bump_revision()))


def revoke(tx: Transaction, key_id: str) -> None:
    tx.execute(api_keys.update().where(api_keys.c.id == key_id).values(revoked_at=tx.now, revision=tx.bump_revision()))


def update_limits(tx: Transaction, key: Key) -> None:
    values = {"priority": key.priority, "weight": key.weight, "limits": key.limits, "revision": tx.bump_revision()}
    tx.execute(api_keys.update().where(api_keys.c.id == key.id).values(values))
