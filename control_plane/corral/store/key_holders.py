"""Which secret keys each running process has. Each record is a lease, so that of a crashed process expires."""

import msgspec
from msgspec import Struct

from corral.store import leases
from corral.store.database import Transaction
from corral.store.tables import leases as table

LEASE_SECS = 30.0

_PREFIX = "secret keys "
_IS_OURS = table.c.name.startswith(_PREFIX)


class KeyHolder(Struct, frozen=True):
    """A process, and the fingerprints of its keys."""

    id: str
    address: str
    key: str
    fallback: str | None


def renew(tx: Transaction, holder: KeyHolder) -> None:
    tx.execute(table.delete().where(_IS_OURS, table.c.lease_until <= tx.now))
    leases.acquire(tx, _PREFIX + msgspec.json.encode(holder).decode(), holder.id, LEASE_SECS)


def running(tx: Transaction) -> list[KeyHolder]:
    rows = tx.execute(table.select().where(_IS_OURS, table.c.lease_until > tx.now))
    holders = [msgspec.json.decode(row.name.removeprefix(_PREFIX), type=KeyHolder) for row in rows]
    return sorted(holders, key=lambda holder: holder.address)
