"""What a stopped process leaves behind."""

from corral.domain.errors import Conflict, NotFound
from corral.domain.processes import ProcessRecord
from corral.domain.routers import RouterLease
from corral.store import events, jobs, leases, processes, routers
from corral.store.database import Transaction


def register(tx: Transaction, process_id: str, record: ProcessRecord) -> None:
    processes.put(tx, process_id, record)
    routers.settle_drains(tx)  # which also notices a restore, so that its hold begins now and not at the next drain


def retire(tx: Transaction, process_id: str) -> None:
    """Give up every lease of a process. The caller must know that it has stopped: silence is not enough."""
    jobs.release_all(tx, process_id)
    leases.release_all(tx, process_id)
    routers.remove(tx, process_id)
    processes.delete(tx, process_id)


def retire_detached(tx: Transaction, process_id: str) -> None:
    routers.hold_drains(tx, "a router from before an upgrade, a reboot or a restore was taken off the list")
    retire(tx, process_id)


def record_lost(tx: Transaction, process_id: str) -> None:
    """For a process that was found to have stopped without retiring itself."""
    for lease in routers.leases(tx):
        if lease.id == process_id:
            message = f"The router at {lease.address} stopped without shutting down"
            events.record(tx, "router.lost", f"{message}. It last reported {lease.in_flight} request(s) in flight")


def dismiss(tx: Transaction, router_id: str, actor: str) -> RouterLease:
    """Retire a silent router that an operator has declared dead."""
    lease = next((lease for lease in routers.leases(tx) if lease.id == router_id), None)
    if lease is None:
        raise NotFound(f"No router has the id {router_id}", code="router_not_found")
    if not lease.silent:
        message = f"The router at {lease.address} reported within the last {routers.LEASE_SECS:g} s, so it may be alive"
        raise Conflict(message, code="router_is_live")
    events.record(tx, "router.dismissed", f"The router at {lease.address} was dismissed", actor=actor)
    if tx.secs_since_outage < routers.LEASE_SECS:
        routers.hold_drains(tx, "a router was dismissed just after an outage, which silences live ones too")
    retire(tx, router_id)
    return lease
