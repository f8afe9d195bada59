"""Stored responses of the Responses API.

A row's name and its encryption key are derived from the secret key, the caller's key and the response's id. So no other
caller can find it, and the database alone gives nothing away.
"""

import asyncio
import logging
import os
import zlib
from dataclasses import dataclass

import sqlalchemy as sa
from cryptography.hazmat.primitives.ciphers.aead import AESGCM

from corral.store.database import Database, StoreUnavailable, Transaction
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
        sealed = await self.database.read(_select, self._name(key, response_id))
        return None if sealed is None else await asyncio.to_thread(self._unseal, key, response_id, sealed)

    async def delete(self, key: str, response_id: str) -> bool:
        return await self.database.write(_delete, self._name(key, response_id))

    def _name(self, key: str, response_id: str) -> str:
        return self.database.sealer.derive("response name", key, response_id).hex()

    def _cipher(self, key: str, response_id: str) -> AESGCM:
        return AESGCM(self.database.sealer.derive("response content", key, response_id))

    def _seal(self, key: str, response_id: str, content: bytes) -> tuple[str, bytes]:
        nonce, cipher = os.urandom(_NONCE_BYTES), self._cipher(key, response_id)
        return self._name(key, response_id), nonce + cipher.encrypt(nonce, zlib.compress(content, 1), None)

    def _unseal(self, key: str, response_id: str, sealed: bytes) -> bytes:
        cipher = self._cipher(key, response_id)
        return zlib.decompress(cipher.decrypt(sealed[:_NONCE_BYTES], sealed[_NONCE_BYTES:], None))


def prune(tx: Transaction, limit: int) -> int:
    expired = sa.select(responses.c.hash).where(responses.c.expires_at <= tx.now).limit(limit)
    return tx.execute(responses.delete().where(responses.c.hash.in_(expired))).rowcount


def _insert(tx: Transaction, name: str, sealed: bytes, ttl_secs: float, max_bytes: int) -> None:
    """The oldest make room."""
    position = tx.execute(_LAST_END).scalar() or 0
    is_evicted = responses.c.position < position + len(sealed) - max_bytes
    tx.execute(responses.delete().where(is_evicted | (responses.c.hash == name)))
    row = {"hash": name, "position": position, "size": len(sealed), "expires_at": tx.now + ttl_secs, "sealed": sealed}
    tx.execute(responses.insert(), row)


def _select(tx: Transaction, name: str) -> bytes | None:
    return tx.execute(sa.select(responses.c.sealed).where(_is_live(tx, name))).scalar()


def _delete(tx: Transaction, name: str) -> bool:
    return tx.execute(responses.delete().where(_is_live(tx, name))).rowcount > 0


def _is_live(tx: Transaction, name: str) -> sa.ColumnElement[bool]:
    return (responses.c.hash == name) & (responses.c.expires_at > tx.now)
