"""Jobs, their steps, and the audit log's entries."""

from dataclasses import dataclass
from typing import Any, Literal

from msgspec import Struct

JobState = Literal["queued", "running", "waiting", "succeeded", "failed", "cancelled"]
StepState = Literal["pending", "running", "waiting", "succeeded", "skipped", "failed", "cancelled"]
OPEN_STATES: tuple[JobState, ...] = ("queued", "running", "waiting")


class StepRecord(Struct, omit_defaults=True):
    state: StepState = "pending"
    attempts: int = 0
    #: Attempts that raised. Waiting does not use up a step's retries.
    failures: int = 0
    started_at: float | None = None
    finished_at: float | None = None
    due_at: float | None = None
    output: Any = None
    #: What the step waits for.
    note: str | None = None
    error: str | None = None


@dataclass(slots=True)
class Job:
    id: str
    workflow: str
    #: The job that started this one.
    parent_id: str | None
    worker_id: str | None
    #: Kept so that history still reads well once the worker is gone.
    worker_url: str | None
    generation: int | None
    params: dict[str, Any]
    state: JobState
    steps: dict[str, StepRecord]
    error: str | None
    #: Rises with each claim and cancellation; a runner's writes must match it.
    epoch: int
    due_at: float | None
    created_at: float
    finished_at: float | None

    @property
    def is_open(self) -> bool:
        return self.state in OPEN_STATES

    @property
    def waiting_for(self) -> str | None:
        return next((step.note or step.error for step in self.steps.values() if step.state == "waiting"), None)


@dataclass(frozen=True, slots=True)
class Event:
    id: int
    at: float
    kind: str
    message: str
    actor: str
    worker_id: str | None
    job_id: str | None
