"""Jobs, and the definitions that they run."""

from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from msgspec import Struct, structs

JobState = Literal["queued", "running", "waiting", "succeeded", "failed", "cancelled"]
StepState = Literal["pending", "running", "waiting", "succeeded", "skipped", "failed", "cancelled"]
OPEN_STATES: tuple[JobState, ...] = ("queued", "running", "waiting")
#: The kind of subject that the API shows as `worker_id` and `worker_url`.
WORKER = "worker"
DEPLOYMENT = "deployment"


class Subject(NamedTuple):
    """What a job acts on. At most one job runs for a subject at a time."""

    kind: str
    id: str
    #: Kept so that history still reads well once the subject is gone.
    name: str
    #: The version of the subject that the job was started for.
    generation: int | None = None


class Step(Struct, frozen=True, omit_defaults=True):
    #: Keys the step's checkpoint.
    name: str
    #: Selects the code that runs. It defaults to the name.
    kind: str = ""
    params: dict[str, Any] = {}
    after: tuple[str, ...] = ()
    #: The step is skipped unless the job's params have these values.
    when: dict[str, Any] = {}
    retries: int = 0
    retry_delay_secs: float = 1.0
    timeout_secs: float = 10.0
    on_failure: Literal["fail", "continue"] = "fail"

    def __post_init__(self) -> None:
        structs.force_setattr(self, "kind", self.kind or self.name)


class Definition(Struct, frozen=True, omit_defaults=True):
    """A job's own copy of its workflow, so that no edit or upgrade changes a job that has begun."""

    description: str = ""
    steps: tuple[Step, ...] = ()
    #: These run once a step has failed for good. The job fails when they have ended.
    on_failure: tuple[Step, ...] = ()
    #: Whether the job goes on once its subject is gone, as it must if it has steps after removing it.
    outlives_subject: bool = False

    @property
    def all_steps(self) -> tuple[Step, ...]:
        return self.steps + self.on_failure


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
    #: The cause of the wait or the error, for programs.
    code: str | None = None


@dataclass(slots=True)
class Job:
    subject: Subject | None
    id: str
    workflow: str
    definition: Definition
    params: dict[str, Any]
    steps: dict[str, StepRecord]
    created_at: float
    due_at: float | None
    #: The job that started this one.
    parent_id: str | None = None
    state: JobState = "queued"
    #: Set while the job is still open, if its `on_failure` steps are running.
    error: str | None = None
    error_code: str | None = None
    #: Rises with each claim and cancellation; a runner's writes must match it.
    epoch: int = 0
    finished_at: float | None = None

    @property
    def is_open(self) -> bool:
        return self.state in OPEN_STATES

    @property
    def worker_id(self) -> str | None:
        return self.subject.id if self.subject and self.subject.kind == WORKER else None

    @property
    def worker_url(self) -> str | None:
        return self.subject.name if self.subject and self.subject.kind == WORKER else None

    @property
    def deployment(self) -> str | None:
        return self.subject.id if self.subject and self.subject.kind == DEPLOYMENT else None

    @property
    def waiting_for(self) -> str | None:
        return next((step.note or step.error for step in self.steps.values() if step.state == "waiting"), None)
