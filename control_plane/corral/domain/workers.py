"""A registered worker: its spec, what was discovered about it, its health and its lifecycle."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from msgspec import Struct

from corral.domain.address import Address, parse_address
from corral.domain.checks import FailingCheck
from corral.domain.errors import Conflict
from corral.domain.jobs import WORKER, Subject
from corral.domain.specs import ModelSpec, Role, WorkerSpec

Lifecycle = Literal["pending", "failed", "active", "draining", "drained"]
Status = Literal["pending", "ready", "not_ready", "failed", "draining", "drained"]
Circuit = Literal["closed", "half_open", "open"]
#: What a router has seen of a worker, beside its peers, that calls for a check.
Suspicion = Literal["stalled", "errors", "empty", "runaway", "slow"]
DrainCause = Literal["pod_gone", "pod_replaced", "pruned"]
#: Which constraints an engine's own reasoning parser holds back until a thought has ended.
DeferredGrammars = Literal["all", "json_schema"]
Trigger = Literal[
    "activate", "job_failed", "retry", "models_changed", "refresh_failed", "drain", "drain_proven", "in_use", "resume"
]

INITIAL_LIFECYCLE: Lifecycle = "pending"
#: For each trigger, the states in which it is allowed and where it leads. `store.workers.transition` applies it.
TRANSITIONS: dict[Trigger, dict[Lifecycle, Lifecycle]] = {
    "activate": {"pending": "active", "active": "active"},
    "job_failed": {"pending": "failed"},
    "retry": {"failed": "pending"},
    "models_changed": {"active": "pending"},
    "refresh_failed": {"pending": "active"},
    "drain": {"pending": "draining", "failed": "draining", "active": "draining"},
    "drain_proven": {"draining": "drained"},
    "in_use": {"drained": "draining"},
    "resume": {"failed": "pending", "draining": "pending", "drained": "pending"},
}

_CACHE_HALF_LIFE_SECS = 120.0

LOST_KEY = "its api_key was stored under another secret key: restore CORRAL_SECRET_KEY, or set api_key again"


@dataclass(frozen=True)
class Endpoint:
    """All that is needed to call an engine."""

    address: Address
    api_key: str | None = field(default=None, repr=False)


class EngineModel(Struct, frozen=True, omit_defaults=True):
    """A model as its engine describes it."""

    id: str
    aliases: tuple[str, ...] = ()
    context_length: int | None = None
    tokenizer_path: str | None = None
    sampling_defaults: dict[str, float] = {}
    eos_tokens: tuple[int, ...] = ()
    vocab_size: int | None = None
    #: None if the engine does not say.
    takes_images: bool | None = None
    #: True only if the engine says that it cannot generate.
    only_embeds: bool = False
    #: Set only if a prompt cannot have all of the context but one token.
    max_prompt_tokens: int | None = None
    deferred_grammars: DeferredGrammars | None = None


class ServedModel(Struct, frozen=True, omit_defaults=True):
    """A model as it is routed: the engine's description under the spec's overrides."""

    id: str
    engine_name: str
    aliases: tuple[str, ...] = ()
    context_length: int | None = None
    tokenizer_path: str | None = None
    sampling_defaults: dict[str, float] = {}
    eos_tokens: tuple[int, ...] = ()
    vocab_size: int | None = None
    takes_images: bool | None = None
    only_embeds: bool = False
    tool_parser: str | None = None
    reasoning_parser: str | None = None
    tokenizer_hash: str | None = None
    max_prompt_tokens: int | None = None
    deferred_grammars: DeferredGrammars | None = None


class Handoff(Struct, frozen=True, omit_defaults=True):
    """How an engine transfers a request's KV cache or embeddings to another of its kind."""

    #: `rooms`: all legs run at once and share a bootstrap room. `parameters`: decode gets prefill's transfer params.
    style: Literal["rooms", "parameters"]
    #: The transfer backend. Only workers with the same one are paired.
    transport: str | None = None
    #: The role that it was launched in, if it says.
    role: Role | None = None
    bootstrap_port: int | None = None
    engine_id: str | None = None
    has_encoders: bool = False
    #: The model has a vision tower, which this worker has not loaded.
    language_only: bool = False
    #: Corral's worker speaks TokenSpeed's protocol to routers, but its own to its peers.
    is_corral_worker: bool = False


class PixelIntake(Struct, frozen=True, omit_defaults=True):
    """The form in which an engine takes preprocessed images."""

    dtype: str = "float32"
    can_share: bool = False
    #: Identifies its /dev/shm, which another machine or container does not share.
    shm_namespace: str | None = None


class ToolFormatFound(Struct, frozen=True):
    """How the router reads a model's tool calls."""

    #: A named parser, `derived` or `none`.
    name: str
    example: str | None
    #: Whether it has read back the calls that the chat template writes. None if the template writes none.
    is_proven: bool | None


class Facts(Struct, frozen=True):
    """What the last finished probe found."""

    url: str
    runtime_type: str
    version: str | None
    dp_size: int | None
    models: tuple[ServedModel, ...]
    #: The listed model that each id in the spec was found to stand for.
    bindings: dict[str, str] = {}
    device: str | None = None
    kernels: str | None = None
    #: None for an engine that cannot split a request.
    handoff: Handoff | None = None
    pixels: PixelIntake = PixelIntake()
    #: By model, for an engine that takes token ids.
    tool_formats: dict[str, ToolFormatFound] = {}


class LongRequest(Struct, frozen=True):
    """A request that has had no output yet, and that a sound worker could still be at work on."""

    #: Its prefill, or the writing of an answer that is not streamed.
    phase: Literal["prompt", "answer"]
    #: In whole seconds since the epoch.
    sent_at: int


class OpenRequest(Struct, frozen=True):
    id: str
    caller: str
    #: In whole seconds since the epoch.
    started_at: int


class RecentFailures(Struct, frozen=True):
    """Of a worker's last `requests`, `count` failed or were refused."""

    count: int
    requests: int
    last_at: float
    last_cause: str


class Stall(Struct, frozen=True):
    """Requests that have had no output for longer than a sound worker takes."""

    requests: int
    #: In whole seconds since the epoch.
    since: int


class CacheHits(Struct, frozen=True):
    """The prompt tokens that were expected in a worker's cache, each weighing less as it ages."""

    tokens: float = 0.0
    #: In seconds since the epoch.
    at: float = 0.0

    def worth(self, now: float) -> float:
        return self.tokens * math.pow(0.5, max(now - self.at, 0) / _CACHE_HALF_LIFE_SECS)


class Activity(Struct, frozen=True, omit_defaults=True):
    """What one router has seen of a worker's work. The counts only rise."""

    #: Rises whenever the worker has sent output.
    progress: int = 0
    faults: int = 0
    #: The responses that have begun, and the sum of the times that they took to begin.
    responses: int = 0
    wait_secs: float = 0.0
    #: Its oldest request, if that is one.
    long_request: LongRequest | None = None
    #: While it is draining, its oldest requests.
    open_requests: tuple[OpenRequest, ...] = ()
    #: The requests that its latest drain has cut.
    requests_cut: int = 0
    #: In seconds since the epoch, or 0: its last success, and when its circuit stopped being closed.
    succeeded_at: float = 0
    circuit_opened_at: float = 0
    failures: RecentFailures | None = None
    stall: Stall | None = None
    #: How many of this router's requests it was found to run at once.
    learned_capacity: int | None = None
    #: As a canary: the requests that it turned down, and that another worker then answered.
    refusals: int = 0
    #: The time that its prompts or images take it, and the time that they have spent behind others.
    work_secs: float = 0.0
    queued_secs: float = 0.0
    cache_hits: CacheHits = CacheHits()
    #: The requests that ended before their response began, as when their clients gave up.
    unanswered: int = 0
    #: The other routers that share `learned_capacity`.
    peers: int = 0


class Traffic(Struct, frozen=True):
    """One router's request counts and circuit for one worker."""

    in_flight: int = 0
    requests_total: int = 0
    circuit: Circuit = "closed"
    error: str | None = None
    suspicion: Suspicion | None = None
    activity: Activity = Activity()


class StagedChange(Struct, frozen=True):
    """A change to how a serving worker is reached, as it is stored until a probe has passed."""

    #: The spec's fields that change.
    fields: dict[str, Any]
    sealed_key: str | None
    api_key_env: str | None
    #: False once its job has failed or was cancelled. It is then kept only for a retry.
    is_open: bool = True


class Selector(Struct, frozen=True, omit_defaults=True):
    """How a bulk job chose its workers."""

    pool: str | None = None
    labels: dict[str, str] = {}
    #: A hash of the ids that it named, which may be thousands.
    ids_digest: str | None = None


class DrainOwner(Struct, frozen=True, omit_defaults=True):
    """Who took a worker out of service."""

    actor: str
    #: None unless a bulk job drained it.
    selector: Selector | None = None
    #: A later bulk drain found it out of service, so the resume that follows that drain must not put it back.
    was_skipped: bool = False
    #: Set by discovery and by a prune. Each calls off only its own drains.
    cause: DrainCause | None = None
    #: The declared workflow whose step drained it.
    workflow: str | None = None
    #: When it stopped getting requests. None for a drain from before this was recorded.
    since: float | None = None
    #: Counted when the drain is proven.
    requests_cut: int = 0


class ReplicaOf(Struct, frozen=True):
    deployment: str
    #: The revision that it was started from.
    template: int


@dataclass(frozen=True, slots=True)
class Worker:
    id: str
    source: str
    created_at: float
    spec: WorkerSpec
    api_key: str | None = field(repr=False)
    key_lost: bool
    #: The variable that a fleet file took the key from.
    api_key_env: str | None
    #: Rises with each command that outdates running jobs and probes.
    generation: int
    lifecycle: Lifecycle
    #: Why the last job is waiting or has failed.
    job_error: str | None
    drain_reason: str | None
    #: The first snapshot in which the worker is draining.
    drain_revision: int | None
    #: Routers must end the requests that they still have there.
    cut: bool
    facts: Facts | None
    #: Why its health check fails.
    health_error: str | None
    flushed_at: float | None = None
    drain_owner: DrainOwner | None = None
    #: The worker as it will be if the probe that is under way passes.
    staged: "Worker | None" = None
    failing_check: FailingCheck | None = None
    replica_of: ReplicaOf | None = None

    @property
    def desired(self) -> "Worker":
        """What was last asked for, whether or not it is in force yet."""
        return self.staged or self

    @property
    def as_subject(self) -> Subject:
        return Subject(WORKER, self.id, self.spec.url, self.generation)

    @property
    def drain_cause(self) -> DrainCause | None:
        return self.drain_owner.cause if self.drain_owner else None

    @property
    def drained_since(self) -> float | None:
        return self.drain_owner.since if self.drain_owner else None

    @property
    def requests_cut(self) -> int:
        """By the drain that it is in, as far as that has been proven."""
        return self.drain_owner.requests_cut if self.drain_owner else 0

    @property
    def is_out_of_service(self) -> bool:
        return self.lifecycle in ("draining", "drained")

    @property
    def quarantine(self) -> FailingCheck | None:
        return self.failing_check if self.failing_check and self.failing_check.is_quarantined else None

    def fails(self, model_id: str, check_name: str) -> bool:
        failure = self.failing_check.failure if self.failing_check else None
        return failure is not None and (failure.model, failure.check) == (model_id, check_name)

    @property
    def is_hung(self) -> bool:
        """It is quarantined for giving no answer at all."""
        return self.quarantine is not None and self.quarantine.failure.code == "timeout"

    @property
    def status(self) -> Status:
        if self.lifecycle != "active":
            return self.lifecycle
        return "not_ready" if self.health_error or self.key_lost or self.quarantine else "ready"

    @property
    def last_error(self) -> str | None:
        if self.key_lost:
            return LOST_KEY
        if self.lifecycle == "active":
            failing = self.failing_check.failure.reason if self.failing_check else None
            return self.health_error or failing or self.job_error
        return self.job_error

    @property
    def models(self) -> tuple[ServedModel, ...]:
        return self.facts.models if self.facts else ()

    @property
    def model_ids(self) -> list[str]:
        return [model.id for model in self.models or self.spec.models]

    @property
    def has_failed_model_change(self) -> bool:
        """Whether a failed probe has left it routing other models than its spec names."""
        if self.lifecycle != "active" or not self.job_error:
            return False
        if not self.spec.models:
            return any(model.id != model.engine_name for model in self.models)
        return [(one.id, one.aliases) for one in self.models] != [(one.id, one.aliases) for one in self.spec.models]

    @property
    def handoff(self) -> Handoff | None:
        return self.facts.handoff if self.facts else None

    @property
    def bootstrap_port(self) -> int | None:
        """None if neither its spec nor its engine names one."""
        has_one = self.spec.worker_type in ("encode", "prefill")
        return self.spec.bootstrap_port or (self.handoff.bootstrap_port if self.handoff and has_one else None)

    @property
    def endpoint(self) -> Endpoint:
        return Endpoint(parse_address(self.facts.url if self.facts else self.spec.url), self.api_key)


def next_lifecycle(current: Lifecycle, trigger: Trigger) -> Lifecycle:
    if current not in TRANSITIONS[trigger]:
        raise Conflict(f"A worker that is {current} does not allow {trigger!r}", code="invalid_transition")
    return TRANSITIONS[trigger][current]


def serve_models(
    spec: WorkerSpec, listed: tuple[EngineModel, ...], bindings: Mapping[str, str]
) -> tuple[ServedModel, ...]:
    """Every listed model is routed, unless the spec names the ones it wants.

    A name that is bound to a listed model is dropped with that model, so that no other model is served under it.
    """
    if not spec.models:
        return tuple(_serve(ModelSpec(model.id, model.aliases), model) for model in listed)
    by_id = {model.id: model for model in listed}
    served = []
    for wanted in spec.models:
        found = by_id.get(wanted.id)
        if found is None and wanted.id in bindings:
            found = by_id.get(bindings[wanted.id])
        elif found is None:
            # If the engine lists one model, an unknown name is taken as a rename of it.
            found = listed[0] if len(listed) == 1 else EngineModel(wanted.id)
        if found is not None:
            served.append(_serve(wanted, found))
    return tuple(served)


def _serve(wanted: ModelSpec, found: EngineModel) -> ServedModel:
    return ServedModel(
        id=wanted.id,
        engine_name=found.id,
        aliases=wanted.aliases,
        context_length=wanted.context_length or found.context_length,
        tokenizer_path=wanted.tokenizer_path or found.tokenizer_path,
        sampling_defaults=found.sampling_defaults,
        eos_tokens=found.eos_tokens,
        vocab_size=found.vocab_size,
        takes_images=found.takes_images,
        only_embeds=found.only_embeds,
        tool_parser=wanted.tool_parser,
        reasoning_parser=wanted.reasoning_parser,
        max_prompt_tokens=found.max_prompt_tokens,
        deferred_grammars=found.deferred_grammars,
    )
