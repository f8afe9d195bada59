"""The fingerprints of requests that crash workers, so that every router refuses them."""

from corral.store.database import Transaction
from corral.store.tables import poison_requests

_UNTIL = poison_requests.c.blocked_until


def block(tx: Transaction, fingerprint: str, secs: float) -> None:
    tx.execute(poison_requests.delete().where((poison_requests.c.fingerprint == fingerprint) | (tx.now > _UNTIL)))
    tx.execute(poison_requests.insert(), {"fingerprint": fingerprint, "blocked_until": tx.now + secs})


def blocked(tx: Transaction) -> dict[str, float]:
    """The seconds that are left, by fingerprint."""
    rows = tx.execute(poison_requests.select().where(tx.now < _UNTIL))
    return {row.fingerprint: row.blocked_until - tx.now for row in rows}
