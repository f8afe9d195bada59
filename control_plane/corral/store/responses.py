"""Stored responses of the Responses API.

A row's name and its encryption key are derived from the secret key, the caller's key and the response's id. So no other
caller can find it, and the database alone gives nothing away. The name begins with the secret key's fingerprint, which
tells a rotation what still needs that key. Rows from before fingerprints have none.
"""

import asyncio
import logging
import os
import zlib
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

import sqlalchemy as sa
from cryptography.hazmat.primitives.ciphers.aead import AESGCM

from corral.store.database import Database, StoreUnavailable, Transaction
from corral.store.sealing import SecretKey
from corral.store.tables import responses

log = logging.getLogger(__name__)

# How long a finished answer waits for the database.
_SAVE_SECS = 5
_NONCE_BYTES = 12
_LAST_END = sa.select(responses.c.position + responses.c.size).order_by(responses.c.position.desc()).limit(1)


@dataclass(frozen=True)
class StoredResponses:
    database: Database
    ttl_secs: float
    #: Of all responses together, as they are stored.
    max_bytes: int

    async def save(self, key: str, response_id: str, content: bytes) -> bool:
        if not (self.max_bytes and self.database.is_available):
            return False
        name, sealed = await asyncio.to_thread(self._seal, key, response_id, content)
        if len(sealed) > self.max_bytes:
            return False
        try:
            async with asyncio.timeout(_SAVE_SECS):
                await self.database.write(_insert, name, sealed, self.ttl_secs, self.max_bytes)
        except (StoreUnavailable, TimeoutError):
            log.warning("A response was not stored, since the database is unavailable or slow")
            return False
        return True

    async def load(self, key: str, response_id: str) -> bytes | None:
        names = self._names(key, response_id)
        if (row := await self.database.read(_select, names)) is None:
            return None
        return await asyncio.to_thread(_unseal, _cipher(names[row.hash], key, response_id), row.sealed)

    async def delete(self, key: str, response_id: str) -> bool:
        return await self.database.write(_delete, self._names(key, response_id))

    def _names(self, key: str, response_id: str) -> dict[str, SecretKey]:
        """Each name that the row may have, with the secret key that it would be sealed under."""
        names = {_name(secret, key, response_id): secret for secret in self.database.sealer.keys}
        return names | {name.partition(":")[2]: secret for name, secret in names.items()}

    def _seal(self, key: str, response_id: str, content: bytes) -> tuple[str, bytes]:
        secret, nonce = self.database.sealer.key, os.urandom(_NONCE_BYTES)
        sealed = nonce + _cipher(secret, key, response_id).encrypt(nonce, zlib.compress(content, 1), None)
        return _name(secret, key, response_id), sealed


def under_key(tx: Transaction, fingerprint: str) -> tuple[int, float | None]:
    """How many responses may need that secret key, and when the last of them expires."""
    may_need_it = responses.c.hash.startswith(f"{fingerprint}:") | ~responses.c.hash.contains(":")
    query = sa.select(sa.func.count(), sa.func.max(responses.c.expires_at))
    count, expires_at = tx.execute(query.where(may_need_it, responses.c.expires_at > tx.now)).one()
    return count, expires_at


def prune(tx: Transaction, limit: int) -> int:
    expired = sa.select(responses.c.hash).where(responses.c.expires_at <= tx.now).limit(limit)
    return tx.execute(responses.delete().where(responses.c.hash.in_(expired))).rowcount


def _name(secret: SecretKey, key: str, response_id: str) -> str:
    return f"{secret.fingerprint}:{secret.derive('response name', key, response_id).hex()}"


def _cipher(secret: SecretKey, key: str, response_id: str) -> AESGCM:
    return AESGCM(secret.derive("response content", key, response_id))


def _unseal(cipher: AESGCM, sealed: bytes) -> bytes:
    return zlib.decompress(cipher.decrypt(sealed[:_NONCE_BYTES], sealed[_NONCE_BYTES:], None))


def _insert(tx: Transaction, name: str, sealed: bytes, ttl_secs: float, max_bytes: int) -> None:
    """The oldest make room."""
    position = tx.execute(_LAST_END).scalar() or 0
    is_evicted = responses.c.position < position + len(sealed) - max_bytes
    tx.execute(responses.delete().where(is_evicted | (responses.c.hash == name)))
    row = {"hash": name, "position": position, "size": len(sealed), "expires_at": tx.now + ttl_secs, "sealed": sealed}
    tx.execute(responses.insert(), row)


def _select(tx: Transaction, names: Collection[str]) -> sa.Row[*tuple[Any, ...]] | None:
    # An engine may use an id twice. The later response counts, whichever key it is under.
    query = sa.select(responses.c.hash, responses.c.sealed, responses.c.position).where(_is_live(tx, names))
    return max(tx.execute(query), key=lambda row: row.position, default=None)


def _delete(tx: Transaction, names: Collection[str]) -> bool:
    return tx.execute(responses.delete().where(_is_live(tx, names))).rowcount > 0


def _is_live(tx: Transaction, names: Collection[str]) -> sa.ColumnElement[bool]:
    return responses.c.hash.in_(list(names)) & (responses.c.expires_at > tx.now)
