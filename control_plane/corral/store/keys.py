"""Corral's own API keys, stored as hashes."""

import sqlalchemy as sa

from corral.store.database import Transaction
from corral.store.tables import api_keys

_ADMIN = "admin"


def ensure_admin(tx: Transaction, candidate_hash: str) -> str:
    """The hash of the stored admin key. The candidate becomes that key if there is none."""
    stored: str | None = tx.execute(sa.select(api_keys.c.hash).where(api_keys.c.name == _ADMIN)).scalar()
    if stored is None:
        tx.execute(api_keys.insert().values(hash=candidate_hash, name=_ADMIN, role=_ADMIN, created_at=tx.now))
    return stored or candidate_hash
