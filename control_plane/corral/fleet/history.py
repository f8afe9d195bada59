"""The fleet's version, and going back to an earlier apply."""

import hashlib

import msgspec

from corral.domain import sources
from corral.domain.address import parse_address
from corral.domain.applies import ApplyContent
from corral.domain.errors import Conflict
from corral.domain.snapshot import Snapshot
from corral.fleetfile.diff import Diff
from corral.store import applies, declarations, jobs, models, snapshots
from corral.store.database import Transaction
from corral.workflows.definitions import REMOVE


def version(tx: Transaction, known: Snapshot) -> str:
    """It changes with all that a file can declare, and as soon as an apply is accepted. Not with health or drains."""
    snapshot, leaving = snapshots.load(tx, known), jobs.busy_workers(tx, REMOVE.name)
    workers = {
        worker.id: (worker.desired.spec, worker.desired.api_key_env, worker.source)
        for worker in snapshot.workers.values()
        if worker.id not in leaving and worker.source not in sources.TRANSIENT_SOURCES
    }
    receivers = {name: (one.declared, one.source) for name, one in declarations.receivers(tx).items()}
    settings = [snapshot.model_settings, models.sources(tx), declarations.all_workflows(tx), receivers]
    declared = msgspec.json.encode([workers, settings, applies.last_change(tx)], order="sorted")
    return hashlib.sha256(declared).hexdigest()[:32]


def before_last_change(tx: Transaction, owner: str | None) -> int:
    """The newest apply that succeeded before the owner's last one that changed something."""
    newest_first, _ = applies.page(tx, source=sources.file_source(owner), limit=applies.KEPT)
    changed = next((one.number for one in newest_first if one.summary), 0)
    if found := next((one for one in newest_first if one.number < changed and one.state == "succeeded"), None):
        return found.number
    whose = f"The owner {owner} has" if owner else "The files with no owner have"
    raise Conflict(f"{whose} no earlier apply that succeeded. `corral history` lists them", code="nothing_to_roll_back")


def left_in_place(content: ApplyContent) -> set[str]:
    """What was there at that apply without being listed. A rollback to it does not prune these."""
    diff = msgspec.convert(content.diff, Diff)
    return {*(parse_address(one.url).identity for one in (*diff.unlisted, *diff.strays)), *diff.unlisted_settings}
