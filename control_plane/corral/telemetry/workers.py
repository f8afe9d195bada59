"""The metrics that name a registered worker. Each has at most one series for a worker, which ends with it."""

from collections.abc import Collection, Iterator

from corral.domain.workers import Worker
from corral.telemetry.metrics import Metric, gauge


def worker_metrics(workers: Collection[Worker]) -> Iterator[Metric]:
    yield gauge(
        "corral_worker_status",
        "1 for the worker's present status.",
        ("worker", "role", "pool", "status"),
        {(one.spec.url, one.spec.worker_type, one.spec.pool, one.status): 1 for one in workers},
    )
    failing = {one.spec.url: one.failing_check for one in workers if one.failing_check}
    yield gauge(
        "corral_worker_failing_check",
        "1 while the worker fails the check.",
        ("worker", "model", "check", "quarantined"),
        {
            (url, one.failure.model, one.failure.check, str(one.is_quarantined).lower()): 1
            for url, one in failing.items()
        },
    )
