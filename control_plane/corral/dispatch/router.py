"""One router's state, which all its requests share, and its changes with each snapshot."""

import asyncio
import heapq
import logging
import time
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Protocol

from corral.dispatch.attempt import Attempt
from corral.dispatch.clients import Connect, EngineClients
from corral.dispatch.inspection import Inspector
from corral.dispatch.leg import Leg
from corral.dispatch.poison import PoisonGuard
from corral.dispatch.queueing import QueueLimits, Queues
from corral.dispatch.retries import RetryBudget, RetrySettings
from corral.dispatch.tokenizers import Tokenizers
from corral.domain.check_policy import CheckPolicy
from corral.domain.engine_errors import EngineError, TransportError, WorkerHung
from corral.domain.engine_reports import EngineInfo
from corral.domain.policies import Parameters, PolicyName
from corral.domain.routers import MAX_NAMED_REQUESTS, ModelDemand, RouterReport
from corral.domain.snapshot import Snapshot
from corral.domain.specs import Role
from corral.domain.workers import LOST_KEY, OpenRequest, Traffic, Worker
from corral.prompts.tokenizer import Tokenizer
from corral.routing.breaker import BreakerSettings
from corral.routing.table import RoutingTable
from corral.routing.target import Shared
from corral.telemetry.meter import Meter
from corral.telemetry.requests import ModelCounts, RequestCounts

log = logging.getLogger(__name__)


class Incidents(Protocol):
    """What a router tells the control plane besides its traffic. Called on a request's path, so it must not wait."""

    def circuit_opened(self, worker: Worker, cause: str) -> None: ...

    def circuit_closed(self, worker: Worker) -> None: ...

    def request_blocked(self, fingerprint: str, secs: float, request_id: str, dead: Sequence[Worker]) -> None: ...

    def engine_described(self, worker: Worker, info: EngineInfo) -> None: ...


@dataclass(frozen=True)
class RouterSettings:
    policies: Mapping[Role, PolicyName]
    parameters: Parameters
    breaker: BreakerSettings
    retries: RetrySettings
    timeout_secs: float
    check_policy: CheckPolicy
    queue_limits: QueueLimits


class Router:
    def __init__(
        self,
        settings: RouterSettings,
        connect: Connect,
        tokenizers: Tokenizers,
        incidents: Incidents,
    ) -> None:
        self.snapshot = Snapshot()
        #: Set when a drain may be waiting for the next report, when the table has changed, and when the keys have.
        self.drain_news, self.table_news, self.key_news = asyncio.Event(), asyncio.Event(), asyncio.Event()
        self._incidents = incidents
        self.shared = Shared(settings.breaker, self.drain_news.set, self._circuit_opened, self._circuit_closed)
        self.table = RoutingTable(settings.policies, settings.parameters, self.shared)
        self.queues = Queues(self.table, settings.queue_limits)
        self.shared.on_room = self.queues.on_room
        self.clients = EngineClients(connect)
        self.inspector = Inspector(self.clients, incidents.engine_described)
        self.poison = PoisonGuard(self.inspector, incidents.request_blocked)
        self.retries, self.retry_budget = settings.retries, RetryBudget(settings.retries.budget_ratio)
        self.timeout_secs = settings.timeout_secs
        self.attempts: set[Attempt] = set()
        self.meter = Meter()
        self.counts = RequestCounts()
        self.check_policy = settings.check_policy
        self._stored_tokenizers = tokenizers
        self.tokenizers: dict[str, Tokenizer | None] = {}

    async def apply(self, snapshot: Snapshot) -> None:
        self.tokenizers = await self._load_tokenizers(snapshot)
        # No await from here on: requests and reports see the old table or the new one.
        if snapshot.keys != self.snapshot.keys:
            self.key_news.set()
        before, self.snapshot = self.snapshot.workers, snapshot
        for target in self.table.apply(snapshot, self.tokenizers):
            self.clients.retire(target)
        self.counts.keep(self.table.counted_models, snapshot.all_routes)
        self.table_news.set()
        self.queues.on_new_table()
        for worker in snapshot.workers.values():
            if worker.key_lost and not (worker.id in before and before[worker.id].key_lost):
                log.error("This router cannot use %s: %s", worker.spec.url, LOST_KEY)
            if worker.lifecycle == "draining":
                self.drain_news.set()
                if (earlier := before.get(worker.id)) and earlier.drain_revision != worker.drain_revision:
                    self._begin_drain(worker)
        for attempt, leg in self.open_legs():
            self._cut_if_needed(attempt, leg, before.get(leg.target.worker.id))

    def open_legs(self) -> Iterator[tuple[Attempt, Leg]]:
        return ((attempt, leg) for attempt in self.attempts for leg in attempt.legs if not leg.reservation.is_released)

    def report(self) -> RouterReport:
        self._name_requests_that_hold_drains()
        return replace(self.table.report(), queues=self.queue_depths())

    def queue_depths(self) -> dict[str, ModelDemand]:
        running = defaultdict(list)
        for attempt in self.attempts:
            running[attempt.answering.model.id].append(attempt.context.caller)
        return self.queues.depths(running)

    def traffic(self, worker_id: str) -> Traffic:
        target = self.table.targets.get(worker_id)
        return target.traffic if target else Traffic()

    def counts_of(self, name: str | None) -> ModelCounts | None:
        return self.counts.by_model.get(self.table.resolve(name)) if name else None

    async def close(self) -> None:
        await self.inspector.close()
        await self.clients.close()

    def _circuit_opened(self, worker: Worker, cause: str) -> None:
        self.drain_news.set()  # an apply reads circuits from the reports before it prunes
        self._incidents.circuit_opened(worker, cause)

    def _circuit_closed(self, worker: Worker) -> None:
        self.drain_news.set()
        self._incidents.circuit_closed(worker)

    def _begin_drain(self, worker: Worker) -> None:
        if target := self.table.targets.get(worker.id):
            target.requests_cut = 0

    def _name_requests_that_hold_drains(self) -> None:
        holding = defaultdict(set)
        for attempt, leg in self.open_legs():
            if leg.target.worker.is_out_of_service:
                holding[leg.target.worker.id].add(attempt.context)
        epoch = time.time() - time.monotonic()
        for worker_id, target in self.table.targets.items():
            if worker_id in holding or target.open_requests:
                oldest = heapq.nsmallest(MAX_NAMED_REQUESTS, holding[worker_id], key=lambda one: one.started_at)
                target.open_requests = tuple(
                    OpenRequest(c.id, c.caller.name, int(epoch + c.started_at)) for c in oldest
                )

    def _cut_if_needed(self, attempt: Attempt, leg: Leg, before: Worker | None) -> None:
        worker = leg.target.worker
        if worker.cut:
            leg.target.requests_cut += attempt.cut_by is None
            attempt.cut(leg, EngineError("The worker was drained by force", status=503, code="worker_drained"))
        elif worker.is_hung and not leg.reservation.is_answered:
            attempt.cut(leg, WorkerHung())
        elif self._is_rejected(worker) and not leg.reservation.is_answered and self.table.can_retry(attempt.route):
            attempt.cut(leg, EngineError("The worker's revision was rolled back", status=503, code="worker_drained"))
        elif worker.status == "not_ready" and not leg.reservation.is_answered:
            # It is left to wait if no other worker can take it, unless that keeps other legs waiting.
            just_failed = before is not None and before.status == "ready"
            if (just_failed and attempt.prefill) or self.table.can_retry(attempt.route):
                attempt.cut(leg, TransportError(worker.last_error or "it is not ready"))

    def _is_rejected(self, worker: Worker) -> bool:
        """A revision may have been rolled back because it hangs, and its drain would then wait for such requests."""
        replica = worker.replica_of
        deployment = self.snapshot.deployments.get(replica.deployment) if replica and worker.is_out_of_service else None
        return bool(replica and deployment and replica.template not in (*deployment.promoted, deployment.canary))

    async def _load_tokenizers(self, snapshot: Snapshot) -> dict[str, Tokenizer | None]:
        """Ahead of the table, so that no request waits for SQL."""
        hashes = {model.tokenizer_hash for worker in snapshot.workers.values() for model in worker.models}
        known = self.tokenizers
        return {h: known[h] if h in known else await self._stored_tokenizers.get(h) for h in hashes if h}
