"""What a stopped process leaves behind."""

from corral.store import jobs, leases, routers
from corral.store.database import Transaction


def retire(tx: Transaction, process_id: str) -> None:
    """Give up every lease of a process. The caller must know that it has stopped: silence is not enough."""
    jobs.release_all(tx, process_id)
    leases.release_all(tx, process_id)
    routers.remove(tx, process_id)
