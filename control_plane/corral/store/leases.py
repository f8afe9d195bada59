"""Named leases, for work that one process does on behalf of all."""

from corral.store.database import Transaction
from corral.store.tables import leases


def acquire(tx: Transaction, name: str, holder: str, secs: float) -> bool:
    """Take or renew the lease, unless another holds it."""
    current = tx.execute(leases.select().where(leases.c.name == name)).first()
    if current and current.holder != holder and current.lease_until > tx.now:
        return False
    write = leases.update().where(leases.c.name == name) if current else leases.insert()
    tx.execute(write.values(name=name, holder=holder, lease_until=tx.now + secs))
    return True


def renew(tx: Transaction, name: str, holder: str, secs: float) -> bool:
    """Extend the lease, only if nobody else has had it since the holder took it."""
    own = leases.update().where(leases.c.name == name, leases.c.holder == holder)
    return tx.execute(own.values(lease_until=tx.now + secs)).rowcount > 0


def release_all(tx: Transaction, holder: str) -> None:
    tx.execute(leases.delete().where(leases.c.holder == holder))


def is_held(tx: Transaction, name: str) -> bool:
    return tx.execute(leases.select().where(leases.c.name == name, leases.c.lease_until > tx.now)).first() is not None
