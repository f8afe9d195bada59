"""Browsers that have signed in.

A session stands for the key that opened it, and so ends with that key. The key is sealed under the browser's token,
of which only a hash is stored: neither the cookie nor the database gives it away alone.
"""

import base64
import hashlib

from cryptography.fernet import Fernet

from corral.domain.keys import hash_secret
from corral.store import events
from corral.store.database import Transaction
from corral.store.tables import sessions

LIFE_SECS = 12 * 3600


def start(tx: Transaction, token: str, secret: str, actor: str) -> None:
    sealed = _fernet(token).encrypt(secret.encode()).decode()
    tx.execute(sessions.insert().values(hash=hash_secret(token), sealed_key=sealed, expires_at=tx.now + LIFE_SECS))
    events.record(tx, "session.started", f"{actor} signed in", actor=actor)


def secret_of(tx: Transaction, token: str) -> str | None:
    query = sessions.select().where(sessions.c.hash == hash_secret(token), sessions.c.expires_at > tx.now)
    row = tx.execute(query).first()
    return _fernet(token).decrypt(row.sealed_key).decode() if row else None


def end(tx: Transaction, token: str) -> None:
    tx.execute(sessions.delete().where(sessions.c.hash == hash_secret(token)))


def prune(tx: Transaction) -> None:
    tx.execute(sessions.delete().where(sessions.c.expires_at < tx.now))


def _fernet(token: str) -> Fernet:
    return Fernet(base64.urlsafe_b64encode(hashlib.sha256(f"seal {token}".encode()).digest()))
