"""Each deployment's numbers of replicas, read from the registry."""

from collections.abc import Iterator

from corral.domain.snapshot import Snapshot
from corral.fleet.feed import SnapshotFeed
from corral.store import deployments, snapshots
from corral.store.database import Database, Transaction
from corral.telemetry.metrics import Metric, gauge

_Series = dict[tuple[str, ...], float]


class DeploymentMetrics:
    def __init__(self, database: Database, feed: SnapshotFeed) -> None:
        self._database, self._feed = database, feed
        self._replicas: _Series = {}

    async def refresh(self) -> None:
        known = self._feed.snapshot
        self._replicas = await self._database.read(_read, known) if known.deployments else {}

    def metrics(self) -> Iterator[Metric]:
        labels = ("deployment", "role", "state")
        yield gauge("corral_deployment_replicas", "Replicas that are wanted, and ready.", labels, self._replicas)


def _read(tx: Transaction, known: Snapshot) -> _Series:
    workers, series = snapshots.load(tx, known).workers, _Series()
    for name, deployment in deployments.every(tx).items():
        state = deployments.state_of(tx, deployment, workers)
        for role, wanted in deployment.wanted.items():
            series |= {(name, role, "wanted"): wanted, (name, role, "ready"): state.count_ready(role)}
    return series
