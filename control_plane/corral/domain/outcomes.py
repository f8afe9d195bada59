"""What became of each worker of a job over many."""

from typing import Literal

from msgspec import Struct

from corral.domain.jobs import JobState

Outcome = Literal["done", "failed", "skipped", "cancelled", "not_reached", "in_progress"]

OUTCOMES: dict[JobState, Outcome] = {
    "queued": "in_progress",
    "running": "in_progress",
    "waiting": "in_progress",
    "succeeded": "done",
    "failed": "failed",
    "cancelled": "cancelled",
}
#: For each built-in workflow, those whose success does what a job of it was started for.
SAME_AIM = {
    **dict.fromkeys(("register", "update", "resume", "refresh"), ("update", "resume", "refresh")),
    "drain": ("drain", "remove"),
    "remove": ("remove",),
}


class WorkerOutcome(Struct, frozen=True):
    #: None for a worker that has yet to be added.
    worker_id: str | None
    url: str
    outcome: Outcome = "not_reached"
    reason: str | None = None
    #: The job that decided it: the child, or a later job that took its place.
    job_id: str | None = None
    #: Set in a forced drain.
    requests_cut: int | None = None
