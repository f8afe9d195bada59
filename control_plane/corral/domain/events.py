"""The audit log's entries. Notifications select them by kind."""

from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Literal, get_args

from msgspec import Struct

EventKind = Literal[
    "cache.flushed",
    "check.recovered",
    "check.suspected",
    "deployment.autoscaled",
    "deployment.configured",
    "deployment.promoted",
    "deployment.removed",
    "deployment.removing",
    "deployment.rolled_back",
    "deployment.rolled_out",
    "deployment.scaled",
    "discovery.problem",
    "drains.held",
    "fleet.applied",
    "fleet.maintenance",
    "job.approved",
    "job.awaiting_approval",
    "job.cancelled",
    "job.failed",
    "job.rejected",
    "job.retried",
    "job.started",
    "job.succeeded",
    "key.created",
    "key.revoked",
    "key.updated",
    "model.configured",
    "notification.configured",
    "notification.removed",
    "replica.blocked",
    "replica.failed",
    "replica.started",
    "replica.stopped",
    "request.blocked",
    "route.configured",
    "route.removed",
    "router.dismissed",
    "router.lost",
    "secrets.resealed",
    "session.started",
    "worker.added",
    "worker.changed",
    "worker.check_failed",
    "worker.circuit_closed",
    "worker.circuit_opened",
    "worker.drained",
    "worker.draining",
    "worker.not_ready",
    "worker.quarantined",
    "worker.ready",
    "worker.released",
    "worker.removed",
    "worker.removing",
    "worker.resumed",
    "worker.skipped",
    "worker.suspect",
    "worker.updated",
    "workflow.configured",
    "workflow.removed",
]
EVENT_KINDS: tuple[EventKind, ...] = get_args(EventKind)


class EventInfo(Struct):
    id: int
    at: datetime
    kind: str
    message: str
    actor: str
    worker_id: str | None
    job_id: str | None


@dataclass(frozen=True, slots=True)
class Event:
    id: int
    at: float
    kind: str
    message: str
    actor: str
    worker_id: str | None
    job_id: str | None

    @property
    def info(self) -> EventInfo:
        """As the API and notifications show it."""
        at = datetime.fromtimestamp(self.at, UTC)
        return EventInfo(self.id, at, self.kind, self.message, self.actor, self.worker_id, self.job_id)
