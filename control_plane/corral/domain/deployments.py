"""A deployment as it is stored: its revisions, its replicas, and what routers need to know of it."""

from typing import Literal

from msgspec import Struct

from corral.domain.deployment_specs import Autoscaling, DeploymentSpec
from corral.domain.jobs import DEPLOYMENT, Subject
from corral.domain.routes import Route
from corral.domain.specs import UP_SOURCE, Role

DriverName = Literal["local", "kubernetes", "up"]
#: In the first two, one replica of each role runs the new revision, beside those of the old one.
Phase = Literal["surge", "canary", "replace"]
#: A `new` one has no process yet. A `draining` one's worker is being removed, and a `stopping` one's is gone.
ReplicaState = Literal["new", "running", "draining", "stopping", "ended"]
RevisionOutcome = Literal["rolling_out", "succeeded", "failed", "rolled_back", "superseded"]

_MAX_BACKOFF_SECS = 300
# One failed start may be bad luck, such as a port that was taken meanwhile.
_CRASH_LOOP = 2


class Revision(Struct, frozen=True):
    number: int
    spec: DeploymentSpec
    #: The revision that its replicas run. One that changes only numbers of replicas keeps the earlier one's.
    template: int
    #: The models that its replicas were found to serve.
    models: tuple[str, ...] = ()

    @property
    def expected_models(self) -> tuple[str, ...]:
        return self.models or ((self.spec.model,) if self.spec.model else ())


class RevisionRecord(Struct, frozen=True):
    revision: Revision
    at: float
    actor: str
    #: Why it was made, in words.
    cause: str
    job_id: str
    outcome: RevisionOutcome = "rolling_out"
    error: str | None = None


class Failure(Struct, frozen=True):
    """The recent failures of the replicas of one template and role."""

    template: int
    role: Role
    count: int
    #: How many of the latest, in a row, never became ready.
    failed_starts: int
    at: float
    reason: str

    @property
    def retry_at(self) -> float:
        return self.at + (min(2 ** min(self.count - 2, 20), _MAX_BACKOFF_SECS) if self.count > 1 else 0)

    @property
    def is_crash_loop(self) -> bool:
        return self.failed_starts >= _CRASH_LOOP


class Replica(Struct, frozen=True, omit_defaults=True):
    #: Unique, and also the name of its pod or its log file.
    name: str
    deployment: str
    role: Role
    template: int
    created_at: float
    state: ReplicaState = "new"
    worker_id: str | None = None
    url: str | None = None
    pid: int | None = None
    gpus: tuple[str, ...] = ()
    #: When it first became ready, and since when it has not been.
    ready_at: float | None = None
    unready_since: float | None = None
    #: What it waits for, or why it ended.
    note: str | None = None
    #: It cannot start until someone changes something, as `note` says.
    is_blocked: bool = False
    has_failed: bool = False
    has_exited: bool = False
    ended_at: float | None = None

    @property
    def is_live(self) -> bool:
        return self.state in ("new", "running")

    @property
    def is_dead(self) -> bool:
        """It ended by itself, and only its worker is left to remove."""
        return self.has_exited and self.has_failed


class DeploymentRouting(Struct, frozen=True, omit_defaults=True):
    """The part of a deployment that is in snapshots."""

    #: The templates whose replicas get requests as any worker does.
    promoted: tuple[int, ...] = ()
    canary: int | None = None
    canary_percent: float = 0.0
    #: Its name is an alias of the first, unless a rollout is changing the model. It is then the name of `route`.
    models: tuple[str, ...] = ()
    route: Route | None = None
    #: Whether a request that finds no replica should wait for one.
    holds_requests: bool = False
    #: Whether a request starts a replica, so that it can be served while it has none.
    scales_from_zero: bool = False
    #: Why it has no ready replica, if that is more than that they are starting.
    absence: str | None = None


class Deployment(Struct, frozen=True):
    name: str
    #: Tells its pods from those of an earlier deployment of the same name, or of another Corral.
    uid: str
    source: str
    created_at: float
    target: Revision
    #: What a failed rollout goes back to. None until a revision has served.
    stable: Revision | None = None
    promoted: tuple[int, ...] = ()
    #: Both are set while a rollout is under way.
    phase: Phase | None = None
    rollout_job_id: str | None = None
    #: The autoscaler's numbers.
    scaled: dict[Role, int] = {}
    failures: tuple[Failure, ...] = ()
    #: Why the last rollout was rolled back, until the next change.
    rollback_reason: str | None = None
    #: Why its driver cannot see its replicas.
    driver_error: str | None = None
    is_removing: bool = False
    cuts_requests: bool = False

    @property
    def driver(self) -> DriverName:
        return "up" if self.source == UP_SOURCE else "kubernetes" if self.target.spec.kubernetes else "local"

    @property
    def as_subject(self) -> Subject:
        return Subject(DEPLOYMENT, self.name, self.name, self.target.number)

    @property
    def has_canary(self) -> bool:
        return self.phase in ("surge", "canary")

    @property
    def in_force(self) -> Revision:
        """The one whose replicas serve."""
        return self.stable if self.stable and self.has_canary else self.target

    @property
    def wanted(self) -> dict[Role, int]:
        def count(role: Role, replicas: int | Autoscaling) -> int:
            return replicas.clamp(self.scaled.get(role, 1)) if isinstance(replicas, Autoscaling) else replicas

        by_role = self.in_force.spec.by_role
        return {role: 0 if self.is_removing else count(role, one.replicas) for role, one in by_role.items()}

    def revision_of(self, template: int) -> Revision | None:
        return next((one for one in (self.target, self.stable) if one and one.template == template), None)

    def failure_of(self, template: int, role: Role) -> Failure | None:
        return next((one for one in self.failures if (one.template, one.role) == (template, role)), None)
