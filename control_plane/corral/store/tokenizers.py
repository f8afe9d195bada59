"""Tokenizer bundles, by content hash."""

import hashlib

import msgspec
import sqlalchemy as sa

from corral.store.database import Transaction
from corral.store.tables import tokenizers, workers


def put(tx: Transaction, bundle: bytes) -> str:
    content_hash = hashlib.sha256(bundle).hexdigest()
    touch = tokenizers.update().where(tokenizers.c.hash == content_hash).values(stored_at=tx.now)
    if tx.execute(touch).rowcount == 0:
        tx.execute(tokenizers.insert().values(hash=content_hash, bundle=bundle, stored_at=tx.now))
    return content_hash


def get(tx: Transaction, content_hash: str) -> bytes:
    """One that is missing reads as a bundle with no files, so that it fails only the models that need it."""
    bundle: bytes | None = tx.execute(sa.select(tokenizers.c.bundle).where(tokenizers.c.hash == content_hash)).scalar()
    return bundle or msgspec.msgpack.encode({})


def prune(tx: Transaction, before: float) -> None:
    """Drop old bundles that no worker uses."""
    probed = tx.execute(sa.select(workers.c.facts).where(workers.c.facts.is_not(None))).scalars()
    used = {model.tokenizer_hash for facts in probed for model in facts.models} - {None}
    tx.execute(tokenizers.delete().where(tokenizers.c.stored_at < before, tokenizers.c.hash.not_in(used)))
