"""The routing table, rebuilt from each snapshot."""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Collection, Mapping, Sequence

from msgspec.structs import replace

from corral.domain.errors import CorralError, InvalidRequest, NotFound, Unavailable
from corral.domain.policies import Parameters, PolicyName
from corral.domain.routers import RouterReport
from corral.domain.snapshot import Model, Snapshot
from corral.domain.specs import Role
from corral.domain.workers import LOST_KEY, Traffic, Worker
from corral.engines.base import TransportError
from corral.prompts import bundle
from corral.prompts.tokenizer import Tokenizer
from corral.routing.breaker import BreakerSettings
from corral.routing.incidents import Incidents
from corral.routing.inspection import Inspector
from corral.routing.poison import PoisonGuard
from corral.routing.policies import POLICIES
from corral.routing.policies.base import Policy
from corral.routing.request import RouteRequest
from corral.routing.route import Route
from corral.routing.target import Connect, Shared, Target
from corral.telemetry.meter import Meter
from corral.telemetry.requests import ModelCounts, RequestCounts

log = logging.getLogger(__name__)

_MODELS_NAMED_IN_ERROR = 10


class Router:
    def __init__(
        self,
        connect: Connect,
        fetch_bundle: Callable[[str], Awaitable[bytes]],
        default_policies: Mapping[Role, PolicyName],
        default_parameters: Parameters,
        breaker_settings: BreakerSettings,
        incidents: Incidents | None = None,
    ) -> None:
        self.snapshot = Snapshot()
        self.drain_news = asyncio.Event()
        #: Set when the routes have changed.
        self.route_news = asyncio.Event()
        self.meter = Meter()
        self.counts = RequestCounts()
        self.shared = Shared(connect, breaker_settings, self.drain_news.set, incidents)
        self.inspector = Inspector(self.shared)
        self.poison = PoisonGuard(self.inspector, incidents)
        self._fetch_bundle = fetch_bundle
        self._default_policies = default_policies
        self._default_parameters = default_parameters
        self._targets: dict[str, Target] = {}
        self.routes: dict[str, Route] = {}
        #: They live across snapshots, by model, role, family and name.
        self._policies: dict[tuple[str, Role, str, PolicyName], Policy] = {}
        self._tokenizers: dict[str, Tokenizer | None] = {}
        self._has_unprobed_workers = False

    async def apply(self, snapshot: Snapshot) -> None:
        tokenizers = await self._load_tokenizers(snapshot)
        # No await from here on: requests and reports see the old table or the new one.
        for worker_id in self._targets.keys() - snapshot.workers.keys():
            self.shared.troubled.discard(gone := self._targets.pop(worker_id))
            gone.disconnect()
        for worker in snapshot.workers.values():
            target, before = self._targets.get(worker.id), self.snapshot.workers.get(worker.id)
            if target is None:
                self._targets[worker.id] = Target(worker, self.shared)
            elif target.worker is not worker:
                target.update(worker)
            if worker.key_lost and not (before and before.key_lost):
                log.error("This router cannot use %s: %s", worker.spec.url, LOST_KEY)
            if worker.lifecycle == "draining":
                self.drain_news.set()
        earlier, self._policies = self._policies, {}

        def policy_of(model: Model, role: Role, family: str) -> Policy:
            settings, defaults = model.settings, self._default_parameters
            key = model.id, role, family, settings.policy_in_force(role, self._default_policies)
            if key not in self._policies:
                computes = role in ("regular", "prefill")
                self._policies[key] = earlier.get(key) or POLICIES[key[-1]](computes_prompts=computes)
            self._policies[key].configure(
                settings.parameters.applied_to(defaults, role) if settings.parameters else defaults
            )
            return self._policies[key]

        served = [model for model in snapshot.models.values() if model.workers]
        self.routes = {
            model.id: Route(model, self._targets, tokenizers, policy_of, self.shared.troubled) for model in served
        }
        known, self.snapshot, self._tokenizers = self.snapshot.workers, snapshot, tokenizers
        self._has_unprobed_workers = any(w.lifecycle == "pending" and not w.facts for w in snapshot.workers.values())
        self.counts.keep(self.routes)
        self.route_news.set()
        for worker in snapshot.workers.values():
            if worker.status == "not_ready":
                self._rescue(worker, just_failed=worker.id in known and known[worker.id].status == "ready")

    def find_route(self, request: RouteRequest) -> Route:
        route = self.routes.get(self.resolve(request.model))
        if route is None or not self._is_allowed(request.model, request.allowed):
            raise self.refuse_model(request.model, request.allowed)
        return route

    def served_names(self, allowed: Sequence[str]) -> list[str]:
        """The names and aliases of the models that can be served now."""
        ready = [name for name, route in self.routes.items() if route.has_ready and self._is_allowed(name, allowed)]
        return ready + sorted(alias for alias, model_id in self.snapshot.aliases.items() if model_id in ready)

    def only_model(self, allowed: Sequence[str]) -> str:
        """For a request that names none."""
        names = [name for name in self.routes if self._is_allowed(name, allowed)]
        if not names:
            raise Unavailable("No worker serves any model", code="no_available_workers")
        if len(names) > 1:
            message = (
                f"The field 'model' is required, since there are several: {', '.join(names[:_MODELS_NAMED_IN_ERROR])}"
            )
            raise InvalidRequest(message, code="missing_required_parameter", param="model")
        return names[0]

    def refuse_model(self, name: str, allowed: Sequence[str]) -> CorralError:
        if not self._is_allowed(name, allowed):
            message = f"This key may not use the model {name[:200]!r}, only {', '.join(allowed)}"
            return InvalidRequest(message, code="model_not_allowed", param="model", status=403)
        if reason := self._unready_reason(name):
            message = f"The model {name[:200]} cannot be served now: {reason}"
            return Unavailable(message, code="no_available_workers", param="model")
        served = ", ".join(self.served_names(allowed)[:_MODELS_NAMED_IN_ERROR]) or "none"
        message = f"No worker serves the model {name[:200]!r}. Models served: {served}"
        return NotFound(message, code="model_not_found", param="model")

    def report(self) -> RouterReport:
        traffic = {worker_id: target.traffic for worker_id, target in self._targets.items()}
        # A restore can lose a worker that still has requests. They count for whichever worker has its address next.
        for gone in self.shared.busy:
            if self._targets.get(gone.worker.id) is not gone:
                identity = gone.worker.endpoint.address.identity
                for worker_id, target in self._targets.items():
                    if target.worker.endpoint.address.identity == identity:
                        own = traffic[worker_id]
                        traffic[worker_id] = replace(own, in_flight=own.in_flight + gone.in_flight)
        return RouterReport(self.snapshot.revision, traffic)

    def traffic(self, worker_id: str) -> Traffic:
        target = self._targets.get(worker_id)
        return target.traffic if target else Traffic()

    @property
    def targets(self) -> Collection[Target]:
        return self._targets.values()

    def counts_of(self, name: str | None) -> ModelCounts | None:
        return self.counts.by_model.get(self.resolve(name)) if name else None

    async def close(self) -> None:
        await self.inspector.close()
        await asyncio.gather(*(target.close() for target in self._targets.values()))

    def resolve(self, name: str) -> str:
        return self.snapshot.aliases.get(name, name)

    def _unready_reason(self, name: str) -> str | None:
        """None for a name that no worker has, and that none is expected to bring."""
        model = self.snapshot.find_model(name)
        if model and model.workers:
            return model.unready_reason
        # A worker's models are unknown until its engine is up.
        if (model or not self.routes) and self._has_unprobed_workers:
            return "no worker that has finished registering serves it, and others are still starting"
        return None

    def _is_allowed(self, name: str, allowed: Sequence[str]) -> bool:
        return not allowed or self.resolve(name) in map(self.resolve, allowed)

    def _rescue(self, worker: Worker, *, just_failed: bool) -> None:
        """End what a worker that is down has not begun to answer, if it can move or keeps other legs waiting."""
        for leg in self._targets[worker.id].unanswered():
            route = self.routes.get(leg.model.id)
            if (just_failed and leg.plan.prefill) or (route and route.can_move(leg.plan.request)):
                leg.cut(TransportError(worker.last_error or "it is not ready"))

    async def _load_tokenizers(self, snapshot: Snapshot) -> dict[str, Tokenizer | None]:
        """Ahead of the table, so that no request waits for SQL."""
        hashes = {model.tokenizer_hash for worker in snapshot.workers.values() for model in worker.models}
        known = self._tokenizers
        return {h: known[h] if h in known else await self._load_tokenizer(h) for h in hashes if h}

    async def _load_tokenizer(self, content_hash: str) -> Tokenizer | None:
        files = bundle.unpack(await self._fetch_bundle(content_hash))
        try:
            return await asyncio.to_thread(Tokenizer, files)
        except bundle.TokenizerError as error:
            # It loaded when it was stored, but libraries change. Other models must go on being routed.
            log.error("The stored tokenizer %s no longer loads: %s", content_hash, error)
            return None
