"""Which drivers some process is running, and what each may start."""

from corral.domain.deployments import DriverName
from corral.store import leases
from corral.store.database import Transaction
from corral.store.tables import drivers


def lease_of(name: DriverName) -> str:
    return f"deployments/{name}"


def is_running(tx: Transaction, name: DriverName) -> bool:
    return leases.is_held(tx, lease_of(name))


def announce(tx: Transaction, name: DriverName, allowed: tuple[str, ...]) -> None:
    tx.execute(drivers.delete().where(drivers.c.name == name))
    tx.execute(drivers.insert().values(name=name, allowed=allowed))


def allowed(tx: Transaction, name: DriverName) -> tuple[str, ...]:
    """Engines or namespaces. Empty while no process runs the driver."""
    row = tx.execute(drivers.select().where(drivers.c.name == name)).first()
    return row.allowed if row and is_running(tx, name) else ()
