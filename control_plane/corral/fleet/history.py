"""The fleet's version, and going back to an earlier apply."""

import hashlib

import msgspec

from corral.domain import sources
from corral.domain.address import parse_address
from corral.domain.errors import Conflict
from corral.domain.snapshot import Snapshot
from corral.fleetfile.diff import Diff
from corral.fleetfile.ownership import setting_name
from corral.store import applies, declarations, deployments, jobs, models, routes, snapshots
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
    settings += [snapshot.routes, routes.sources(tx)]
    deployed = (one for one in deployments.every(tx).values() if one.source not in sources.TRANSIENT_SOURCES)
    settings += [{one.name: (one.target.spec, one.source)} for one in deployed if not one.is_removing]
    declared = msgspec.json.encode([workers, settings, applies.last_change(tx)], order="sorted")
    return hashlib.sha256(declared).hexdigest()[:32]


def before_last_change(tx: Transaction, owner: str | None) -> int:
    """The newest apply that succeeded with other files than the owner's last one that changed something."""
    newest_first, _ = applies.page(tx, source=sources.file_source(owner), limit=applies.KEPT)
    if changed := next((one.number for one in newest_first if one.summary), None):
        current = _texts(tx, changed)
        for one in newest_first:
            if one.number < changed and one.state == "succeeded" and _texts(tx, one.number) != current:
                return one.number
    whose = f"The owner {owner} has" if owner else "The files with no owner have"
    raise Conflict(f"{whose} no earlier apply that succeeded. `corral history` lists them", code="nothing_to_roll_back")


def spared_by_rollback(tx: Transaction, number: int) -> set[str]:
    """What later applies did not add: it was there unlisted at that apply, or they adopted it."""
    target, content = applies.require(tx, number)
    then, later = msgspec.convert(content.diff, Diff), msgspec.convert(applies.diffs_since(tx, target), list[Diff])
    adopted = [one for diff in later for one in diff.changed if "owner" in one.fields]
    spared = {*(parse_address(one.url).identity for one in (*then.unlisted, *adopted)), *then.unlisted_settings}
    for diff in later:
        spared |= {setting_name("model", one.id) for one in diff.models if "owner" in one.fields}
        spared |= {setting_name("route", one.id) for one in diff.routes if "owner" in one.fields}
        spared |= {setting_name("workflow", one.id) for one in diff.workflows if "owner" in one.fields}
        spared |= {setting_name("notification", one.id) for one in diff.notifications if "owner" in one.fields}
        spared |= {setting_name("deployment", one.id) for one in diff.deployments if "owner" in one.fields}
    return spared


def _texts(tx: Transaction, number: int) -> list[str]:
    return [file.text for file in applies.require(tx, number)[1].files]
