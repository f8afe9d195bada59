"""What a stopped process leaves behind."""

from corral.domain.errors import Conflict, NotFound
from corral.domain.routers import RouterLease
from corral.store import events, jobs, leases, routers
from corral.store.database import Transaction


def retire(tx: Transaction, process_id: str) -> None:
    """Give up every lease of a process. The caller must know that it has stopped: silence is not enough."""
    jobs.release_all(tx, process_id)
    leases.release_all(tx, process_id)
    routers.remove(tx, process_id)


def dismiss(tx: Transaction, router_id: str, actor: str) -> RouterLease:
    """Retire a silent router on an operator's word."""
    lease = next((lease for lease in routers.leases(tx) if lease.id == router_id), None)
    if lease is None:
        raise NotFound(f"No router has the id {router_id}", code="router_not_found")
    if not lease.silent:
        message = f"The router at {lease.address} reported within the last {routers.LEASE_SECS:g} s, so it may be alive"
        raise Conflict(message, code="router_is_live")
    events.record(tx, "router.dismissed", f"The router at {lease.address} was dismissed", actor=actor)
    retire(tx, router_id)
    return lease
