"""The metrics that a snapshot gives."""

from collections.abc import Iterator
from itertools import product
from typing import get_args

from corral.domain.snapshot import Snapshot
from corral.domain.specs import ROLES
from corral.domain.workers import Status
from corral.telemetry.metrics import Metric, gauge, single


def fleet_metrics(snapshot: Snapshot, age_secs: float, is_database_up: bool) -> Iterator[Metric]:
    workers: dict[tuple[str, ...], int] = dict.fromkeys(product(ROLES, get_args(Status)), 0)
    for worker in snapshot.workers.values():
        workers[worker.spec.worker_type, worker.status] += 1
    yield gauge("corral_workers", "Registered workers.", ("role", "status"), workers)
    yield gauge(
        "corral_model_ready",
        "1 if the model's ready workers can serve it whole.",
        ("model",),
        {(model.id,): model.unready_reason is None for model in snapshot.models.values() if model.workers},
    )
    yield single("corral_snapshot_revision", "The revision of the fleet that this process acts on.", snapshot.revision)
    yield single("corral_snapshot_age_seconds", "Since the database last confirmed that revision.", age_secs)
    yield single("corral_database_up", "1 unless this process's last read or last write failed.", is_database_up)
