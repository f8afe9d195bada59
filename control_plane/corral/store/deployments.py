"""Deployments and their revisions. A change of what routers know of one makes a new snapshot."""

from collections.abc import Mapping

from msgspec.structs import replace

from corral.domain.decoding import suggestion
from corral.domain.deployment_status import DeploymentState
from corral.domain.deployments import Deployment, DeploymentRouting, Revision, RevisionOutcome, RevisionRecord
from corral.domain.errors import NotFound
from corral.domain.workers import Worker
from corral.store import drivers, replicas, workers
from corral.store.database import Transaction
from corral.store.tables import deployment_revisions as revisions
from corral.store.tables import deployments

KEPT_REVISIONS = 50

_ALL = deployments.select().with_only_columns(deployments.c.deployment).order_by(deployments.c.name)
_ROUTINGS = deployments.select().with_only_columns(deployments.c.name, deployments.c.routing)


def every(tx: Transaction) -> dict[str, Deployment]:
    return {one.name: one for one in tx.execute(_ALL).scalars()}


def get(tx: Transaction, name: str) -> Deployment | None:
    # PostgreSQL refuses NUL even in a comparison.
    return None if "\0" in name else tx.execute(_ALL.where(deployments.c.name == name)).scalar()


def require(tx: Transaction, name: str) -> Deployment:
    if (deployment := get(tx, name)) is None:
        advice = suggestion(name, names) if (names := routings(tx)) else "There are none"
        raise NotFound(f"No deployment is named {name[:100]!r}. {advice}", code="deployment_not_found")
    return deployment


def routings(tx: Transaction) -> dict[str, DeploymentRouting]:
    return {row.name: row.routing for row in tx.execute(_ROUTINGS)}


def state_of(tx: Transaction, deployment: Deployment, known: Mapping[str, Worker] | None = None) -> DeploymentState:
    """`known` spares reading its workers, and must be those of this transaction's snapshot."""
    found = replicas.current(tx, deployment.name)
    if known is None:
        known = {one.id: one for one in workers.get_many(tx, [one.worker_id for one in found if one.worker_id])}
    return DeploymentState(deployment, found, known, drivers.is_running(tx, deployment.driver))


def save(tx: Transaction, deployment: Deployment) -> None:
    """Also after a change of its replicas, which may change its routing."""
    routing, is_own = state_of(tx, deployment).routing, deployments.c.name == deployment.name
    stored = tx.execute(_ROUTINGS.where(is_own)).first()
    write = deployments.update().where(is_own) if stored else deployments.insert()
    tx.execute(write.values(name=deployment.name, deployment=deployment, routing=routing))
    if stored is None or stored.routing != routing:
        tx.bump_revision()


def delete(tx: Transaction, name: str) -> None:
    tx.bump_revision()
    tx.execute(deployments.delete().where(deployments.c.name == name))


def history(tx: Transaction, name: str) -> list[RevisionRecord]:
    """Newest first."""
    query = revisions.select().where(revisions.c.deployment == name).order_by(revisions.c.number.desc())
    return [row.record for row in tx.execute(query)]


def add_revision(tx: Transaction, deployment: Deployment, record: RevisionRecord) -> None:
    number, is_own = record.revision.number, revisions.c.deployment == deployment.name
    tx.execute(revisions.insert().values(deployment=deployment.name, number=number, record=record))
    is_stable = revisions.c.number == (deployment.stable.number if deployment.stable else 0)
    tx.execute(revisions.delete().where(is_own, revisions.c.number <= number - KEPT_REVISIONS, ~is_stable))


def update_revision(
    tx: Transaction, name: str, revision: Revision, outcome: RevisionOutcome | None = None, error: str | None = None
) -> None:
    is_own = (revisions.c.deployment == name) & (revisions.c.number == revision.number)
    if row := tx.execute(revisions.select().where(is_own)).first():
        record = replace(row.record, revision=revision)
        record = replace(record, outcome=outcome, error=error) if outcome else record
        tx.execute(revisions.update().where(is_own).values(record=record))
