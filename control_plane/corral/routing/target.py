"""What a router knows about one worker beyond the snapshot: its load, cache and circuit."""

import math
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from itertools import count

from msgspec.structs import replace

from corral.domain.engine_errors import EngineError, KeyRefused, TransportError
from corral.domain.workers import (
    Activity,
    LongRequest,
    OpenRequest,
    ReplicaOf,
    ServedModel,
    Stall,
    Suspicion,
    Traffic,
    Worker,
)
from corral.routing.breaker import Breaker, BreakerSettings
from corral.routing.capacity import LearnedCapacity
from corral.routing.load import Load
from corral.routing.outliers import Window
from corral.routing.recent import RecentOutcomes
from corral.routing.work import Work

_RECENT_SECS = 30
# A worker that refuses at once has no load, and would otherwise get every first try.
_COOLDOWN_SECS = 1.0
_MAX_RANKS = 1024
# With no more free slots than this for each router, the others must hear of a change at once.
_NEAR_FULL = 4
# Long enough for a report to reach the process that runs checks.
_WAIT_DECAY = 0.99
_SUSPICION_SECS = 3.0


@dataclass(eq=False, slots=True)
class Rank:
    """What a policy chooses: a worker, or one of its data-parallel ranks."""

    target: "Target"
    #: None for a worker that has just one.
    index: int | None
    cost: float = 1.0
    #: Rises with each reservation in the fleet, so the lowest is the least recently used.
    turn: int = 0
    load: Load = field(default_factory=Load)
    #: Counts the tokens written to its prefix cache. A prefix last used at or before `cache_floor` is evicted.
    cache_clock: int = 0
    cache_floor: float = 0
    cache_capacity: int | None = None
    #: Whether another router prefers it, when routers place requests at the same moment.
    is_anothers: bool = False

    @property
    def weighted_requests(self) -> float:
        return self.load.requests * self.cost

    def weighted_requests_with_one_more(self) -> float:
        return (self.load.requests + 1) * self.cost

    @property
    def name(self) -> str:
        url = self.target.worker.spec.url
        return url if self.index is None else f"{url}@{self.index}"


@dataclass
class Shared:
    """What all of a router's targets have in common."""

    breaker_settings: BreakerSettings
    #: These three are called on a request's path, so none may wait.
    on_drain_progress: Callable[[], None]
    on_circuit_opened: Callable[[Worker, str], None]
    on_circuit_closed: Callable[[Worker], None]
    #: Those that may be in cooldown or have a circuit that is not closed, so that a choice need not check the rest.
    troubled: set["Target"] = field(default_factory=set)
    #: Those with requests in flight.
    busy: set["Target"] = field(default_factory=set)
    #: Those that are at their limit, and what is called when one no longer is.
    full: set["Target"] = field(default_factory=set)
    on_room: Callable[[], None] = lambda: None
    #: Whether any has ever had a learned capacity.
    has_learned: bool = False
    #: The latest of its targets' times of that name.
    prefills_in_turn_until: float = 0.0
    #: Those with enough new requests to compare with their peers'.
    to_compare: set["Target"] = field(default_factory=set)
    #: For each canary, how far it has come toward its next request, in percent.
    canary_credit: dict[ReplicaOf, float] = field(default_factory=dict)
    turns: Iterator[int] = field(default_factory=lambda: count(1))
    #: How many other routers this one hears. With none, nothing below is kept up.
    peers: int = 0
    #: The share of this router's recent placements that another router's crossed on the way.
    crossed_share: float = 0.0
    #: What they have yet to hear of, and whether it could change their very next choice.
    changed: set["Target"] = field(default_factory=set)
    changed_pools: set[str] = field(default_factory=set)
    changed_tokens: int = 0
    is_urgent: bool = False
    on_change: Callable[[], None] = lambda: None


class Target:
    def __init__(self, worker: Worker, shared: Shared) -> None:
        self._take(worker)
        self.shared = shared
        #: Until when, on the monotonic clock, it is taken to have no /v1/responses.
        self.lacks_responses_until = 0.0
        self.refuses_stream_options = False
        self.ranks = self._make_ranks()
        self.requests_total = self.faults_total = self.refusals_total = self.unanswered_total = self.requests_cut = 0
        self.work = Work()
        self.open_requests: tuple[OpenRequest, ...] = ()
        #: Its reservations, those of them that it has not begun to answer, and those of suspected poison requests.
        self.in_flight = self.unanswered = self.suspects = 0
        #: The same of the routers that this one hears.
        self.others_in_flight = self.others_unanswered = 0
        #: The turns of its reservations, oldest first.
        self.open_turns: list[int] = []
        self.answered_at = self._refused_at = -math.inf
        #: Rises each time that the worker comes back into service.
        self.incarnation = 0
        #: Whether the router has checked on it since its last answer, and found it down.
        self.was_found_dead = False
        #: Another engine may have taken its port, so the next request first asks for its models.
        self.may_have_changed = False
        #: Whether a request has waited long while the worker sent nothing at all, and a request that may explain that.
        self.is_stalled = False
        self.long_request: LongRequest | None = None
        #: What operators are told, which takes more evidence than a check does.
        self.stall: Stall | None = None
        #: About the longest that one of its recent responses took to begin.
        self.longest_wait_secs = 0.0
        self.window, self.last_window = Window(), Window()
        self._outlier: Suspicion | None = None
        self._compared_at = self._wait_secs = 0.0
        self._progress = self._responses = 0
        self._breaker, self._circuit_opened_at = Breaker(shared.breaker_settings), 0.0
        self._recent = RecentOutcomes()
        self.learned = LearnedCapacity()
        #: The most requests that this router and those that it hears may have there, and their share of a capacity.
        self.limit: float = worker.spec.capacity or math.inf
        self._share = 1.0

    @property
    def traffic(self) -> Traffic:
        if self._outlier and time.monotonic() - self._compared_at > _SUSPICION_SECS:
            self._outlier = None
        counts = (self._progress, self.faults_total, self._responses, self._wait_secs)
        signs = (self._recent.succeeded_at, self._circuit_opened_at, self._recent.failures, self.stall)
        learned = None if self.worker.spec.capacity else self.learned.value
        work = (self.refusals_total, self.work.secs, self.work.queued_secs, self.work.cache_hits)
        activity = Activity(*counts, self.long_request, self.open_requests, self.requests_cut, *signs, learned, *work)
        activity = replace(activity, unanswered=self.unanswered_total, peers=self.shared.peers if learned else 0)
        suspicion = "stalled" if self.is_stalled else self._outlier
        return Traffic(
            self.in_flight, self.requests_total, self._breaker.state, self._breaker.cause, suspicion, activity
        )

    @property
    def kind(self) -> object:
        """Workers of one kind support the same requests."""
        worker = self.worker
        assert worker.facts
        models = {(m.context_length, m.max_prompt_tokens, m.tokenizer_hash, m.deferred_grammars) for m in worker.models}
        return worker.facts.runtime_type, self.is_grpc, worker.spec.worker_type, models

    @property
    def listed_models(self) -> list[ServedModel]:
        """Those that the engine listed at its last probe. A spec may also name models that it does not list."""
        assert self.worker.facts
        unlisted = {named.id for named in self.worker.spec.models} - self.worker.facts.bindings.keys()
        return [model for model in self.worker.models if model.id not in unlisted]

    @property
    def occupied(self) -> int:
        """A prefill leg stays open until decode has its KV cache, but takes a slot only until it has answered."""
        if self.worker.spec.worker_type == "prefill":
            return self.unanswered + self.others_unanswered
        return self.in_flight + self.others_in_flight

    @property
    def all_in_flight(self) -> int:
        return self.in_flight + self.others_in_flight

    @property
    def is_in_cooldown(self) -> bool:
        return time.monotonic() - self._refused_at < _COOLDOWN_SECS

    @property
    def answered_recently(self) -> bool:
        return time.monotonic() - self.answered_at < _RECENT_SECS

    def admits(self) -> bool:
        state = self._breaker.state
        # Half open, it takes one trial at a time. A request that is being answered is no longer a trial.
        return state == "closed" or (state == "half_open" and not self.unanswered)

    def update(self, worker: Worker) -> bool:
        """Returns whether later requests need a new connection."""
        before = self.worker
        self._take(worker)
        if len(ranks := self._make_ranks()) != len(self.ranks):
            self.ranks = ranks
        for rank in self.ranks:
            rank.cost = worker.spec.cost
        came_back = worker.status == "ready" and before.status != "ready"
        self.incarnation += came_back
        # After a restore, the same generation can have another key.
        is_same = (worker.generation, worker.facts, worker.api_key) == (before.generation, before.facts, before.api_key)
        if came_back or not is_same:
            was_closed, self._breaker = self._is_closed, Breaker(self.shared.breaker_settings)
            self._report_closing(was_closed)
            self.was_found_dead, self._recent, self.learned = False, RecentOutcomes(), LearnedCapacity()
            self.refuses_stream_options, self._share = False, 1.0
            self.shared.troubled.discard(self)
        if came_back or (worker.facts, worker.flushed_at) != (before.facts, before.flushed_at):
            self.forget_cache()
        self.update_limit()
        return came_back or not is_same or worker.lifecycle != "active"

    def update_limit(self, share: float | None = None) -> None:
        self._share = self._share if share is None else share
        declared = self.worker.spec.capacity
        self.limit = max(round(declared * self._share), 1) if declared else self.learned.limit or math.inf
        self.shared.has_learned |= self.learned.value is not None
        self.update_fullness()

    def update_fullness(self) -> None:
        if self.occupied >= self.limit:
            self.shared.full.add(self)
        elif self in self.shared.full:
            self.shared.full.remove(self)
            self.shared.on_room()

    def record_change(self) -> None:
        """Of this router's requests there."""
        self.update_fullness()
        if (shared := self.shared).peers:
            shared.changed.add(self)
            shared.is_urgent |= self.limit < math.inf and self.limit - self.occupied <= _NEAR_FULL * (shared.peers + 1)
            shared.on_change()

    def record_progress(self, now: float) -> None:
        self.answered_at = now
        self._progress += 1

    def record_response(self, wait_secs: float) -> None:
        self._responses += 1
        self._wait_secs += wait_secs
        self.longest_wait_secs = max(wait_secs, self.longest_wait_secs * _WAIT_DECAY)
        self.window.record_wait(wait_secs)
        self._queue_if_full()

    def record_length(self, tokens: int) -> None:
        self.window.record_length(tokens)
        self._queue_if_full()

    def end_window(self, outlier: Suspicion | None) -> None:
        self.window, self.last_window = Window(), self.window
        if outlier:
            self._outlier, self._compared_at = outlier, time.monotonic()

    def record_success(self) -> None:
        self.was_found_dead = False
        was_closed = self._is_closed
        self._breaker.record_success()
        self._recent.record_success()
        if self in self.shared.troubled and self._is_closed:
            self.shared.troubled.remove(self)
            self._report_closing(was_closed)

    def record_disconnection(self) -> None:
        self.answered_at, self.may_have_changed = -math.inf, True
        self.forget_cache()

    def record_failure(self, error: EngineError) -> None:
        # An engine's message may quote a prompt.
        cause = error.message if isinstance(error, TransportError | KeyRefused) else f"status {error.status}"
        if error.is_fault or error.is_retryable:
            self._recent.record_failure(cause)
        if error.is_fault:
            self.faults_total += 1
            self.window.faults += 1
            self._queue_if_full()
            was_closed = self._is_closed
            self._breaker.record_fault(error.message)
            self.shared.troubled.add(self)
            if was_closed and not self._is_closed:
                self._circuit_opened_at = time.time()
                self.shared.on_circuit_opened(self.worker, cause)
        elif error.is_retryable:
            self._refused_at = time.monotonic()
            self.shared.troubled.add(self)

    def forget_cache(self) -> None:
        for rank in self.ranks:
            rank.cache_floor = rank.cache_clock

    def _take(self, worker: Worker) -> None:
        self.worker, self.is_grpc = worker, worker.endpoint.address.mode == "grpc"

    def _queue_if_full(self) -> None:
        if self.window.is_full:
            self.shared.to_compare.add(self)

    @property
    def _is_closed(self) -> bool:
        return self._breaker.state == "closed"

    def _report_closing(self, was_closed: bool) -> None:
        if not was_closed:
            self.shared.on_circuit_closed(self.worker)

    def _make_ranks(self) -> list[Rank]:
        size = min((self.worker.facts and self.worker.facts.dp_size) or 1, _MAX_RANKS)
        return [Rank(self, index if size > 1 else None, self.worker.spec.cost) for index in range(size)]
