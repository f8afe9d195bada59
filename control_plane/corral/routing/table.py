"""The routing table, rebuilt from each snapshot."""

import random
from collections.abc import Hashable, Mapping, Sequence

from msgspec.structs import replace

from corral.domain.errors import CorralError, InvalidRequest, NotFound, Unavailable
from corral.domain.policies import Parameters, PolicyName
from corral.domain.routers import RouterReport
from corral.domain.snapshot import Model, Snapshot
from corral.domain.specs import Role
from corral.prompts.tokenizer import Tokenizer
from corral.routing import outliers, routes
from corral.routing.policies import POLICIES
from corral.routing.policies.base import Policy
from corral.routing.request import RouteRequest
from corral.routing.selector import ModelEntry, Selection
from corral.routing.target import Shared, Target

_MODELS_NAMED_IN_ERROR = 10
_PEERS_COMPARED = 8


class RoutingTable:
    def __init__(
        self, default_policies: Mapping[Role, PolicyName], default_parameters: Parameters, shared: Shared
    ) -> None:
        self.snapshot = Snapshot()
        #: By worker id, and by model id.
        self.targets: dict[str, Target] = {}
        self.entries: dict[str, ModelEntry] = {}
        self.shared = shared
        self._default_policies = default_policies
        self._default_parameters = default_parameters
        #: By their instance names. They live across snapshots.
        self.policies: dict[str, Policy] = {}
        self._has_unprobed_workers = False

    def apply(self, snapshot: Snapshot, tokenizers: Mapping[str, Tokenizer | None]) -> list[Target]:
        """Returns the targets whose connections must take no more requests."""
        stale = [self.targets.pop(worker_id) for worker_id in self.targets.keys() - snapshot.workers.keys()]
        self.shared.troubled.difference_update(stale)
        self.shared.full.difference_update(stale)
        for worker in snapshot.workers.values():
            if (target := self.targets.get(worker.id)) is None:
                self.targets[worker.id] = Target(worker, self.shared)
            elif target.worker is not worker and target.update(worker):
                stale.append(target)
        earlier, self.policies = self.policies, {}

        def policy_of(model: Model, role: Role, group: Hashable) -> Policy:
            settings, defaults = model.settings, self._default_parameters
            kind = settings.policy_in_force(role, self._default_policies)
            if (name := f"{kind} {role} {model.id} {group or ''}") not in self.policies:
                self.policies[name] = earlier.get(name) or POLICIES[kind](
                    computes_prompts=role in ("regular", "prefill")
                )
            (policy := self.policies[name]).instance_name = name
            policy.configure(settings.parameters.applied_to(defaults, role) if settings.parameters else defaults)
            return policy

        self.entries = {
            model.id: ModelEntry(model, self.targets, tokenizers, policy_of, self.shared, snapshot.canary_percent)
            for model in snapshot.models.values()
            if model.workers
        }
        if credit := self.shared.canary_credit:
            for revision in credit.keys() - {worker.replica_of for worker in snapshot.workers.values()}:
                del credit[revision]
        self.snapshot = snapshot
        self._has_unprobed_workers = any(w.lifecycle == "pending" and not w.facts for w in snapshot.workers.values())
        return stale

    @property
    def counted_models(self) -> list[str]:
        """Those that have metrics."""
        return [name for name, model in self.snapshot.models.items() if model.workers or model.deployments]

    def find(self, request: RouteRequest) -> ModelEntry:
        entry = self.entries.get(self.resolve(request.model))
        if entry is None or not self._is_allowed(request.model, request.allowed):
            raise self.refuse_model(request.model, request.allowed)
        return entry

    def select(self, request: RouteRequest) -> Selection:
        return Selection(self.find(request), request)

    def can_retry(self, request: RouteRequest) -> bool:
        entry = self.entries.get(self.resolve(request.model))
        return entry is not None and entry.can_retry(request)

    def is_held(self, request: RouteRequest) -> bool:
        """Whether its model is a deployment's, which starts a replica if there is none."""
        is_held = request.may_wait_for_replica and self.resolve(request.model) in self.snapshot.held_models
        return is_held and self._is_allowed(request.model, request.allowed)

    def awaits_replica(self, request: RouteRequest) -> bool:
        if not (self.snapshot.held_models and self.is_held(request)):
            return False
        entry = self.entries.get(self.resolve(request.model))
        return entry is None or not entry.has_ready_for(request)

    def is_only_canary(self, model_id: str) -> bool:
        """As when a rollout changes a deployment's model."""
        entry = self.entries.get(model_id)
        return entry is not None and all(self.snapshot.canary_percent(one) is not None for one in entry.model.workers)

    def served_names(self, allowed: Sequence[str]) -> list[str]:
        """The names and aliases of the models that can be served now, or that a request starts."""
        ready = [name for name in self.snapshot.models if self._is_served(name) and self._is_allowed(name, allowed)]
        aliases = sorted(alias for alias, model_id in self.snapshot.aliases.items() if model_id in ready)
        routes = [
            name for name in self.snapshot.all_routes if any(map(self._is_served, self.models_behind(name, allowed)))
        ]
        return [*ready, *aliases, *routes]

    def models_behind(self, name: str, allowed: Sequence[str]) -> list[str]:
        """Those that a route leads this caller to. Empty if the name is no route's."""
        found = routes.targets(self.snapshot, name, allowed, b"") if self.snapshot.find_route(name) else []
        return [one.model for one in found]

    def only_model(self, allowed: Sequence[str]) -> str:
        """For a request that names none."""
        names = [
            name for name in sorted({*self.entries, *self.snapshot.held_models}) if self._is_allowed(name, allowed)
        ]
        if not names:
            raise Unavailable("No worker serves any model", code="no_available_workers")
        if len(names) > 1:
            message = (
                f"The field 'model' is required, since there are several: {', '.join(names[:_MODELS_NAMED_IN_ERROR])}"
            )
            raise InvalidRequest(message, code="missing_required_parameter", param="model")
        return names[0]

    def refuse_model(self, name: str, allowed: Sequence[str]) -> CorralError:
        if self.snapshot.find_route(name) and (behind := routes.targets(self.snapshot, name, allowed, b"")):
            reasons = (f"{one.model}: {self._unready_reason(one.model) or 'it has no workers'}" for one in behind)
            message = f"The route {name[:200]} cannot be served now. {'. '.join(reasons)}"
            return Unavailable(message, code="no_available_workers", param="model")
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
        traffic = {worker_id: target.traffic for worker_id, target in self.targets.items()}
        # A restore can lose a worker that still has requests. They count for whichever worker has its address next.
        for gone in self.shared.busy:
            if self.targets.get(gone.worker.id) is not gone:
                identity = gone.worker.endpoint.address.identity
                for worker_id, target in self.targets.items():
                    if target.worker.endpoint.address.identity == identity:
                        own = traffic[worker_id]
                        traffic[worker_id] = replace(own, in_flight=own.in_flight + gone.in_flight)
        return RouterReport(self.snapshot.revision, traffic)

    def find_outliers(self) -> None:
        """Compare each worker that has had enough new requests with some of its peers."""
        while self.shared.to_compare:
            target = self.shared.to_compare.pop()
            pools = (
                pool for name in target.worker.model_ids if name in self.entries for pool in self.entries[name].pools()
            )
            ready = next((p.ready for p in pools if p.role == target.worker.spec.worker_type), [])
            peers = [peer for peer in random.sample(ready, min(len(ready), _PEERS_COMPARED)) if peer is not target]
            target.end_window(outliers.compare(target.window, [w for p in peers for w in (p.window, p.last_window)]))

    def resolve(self, name: str) -> str:
        return self.snapshot.aliases.get(name, name)

    def _unready_reason(self, name: str) -> str | None:
        """None for a name that no worker has, and that none is expected to bring."""
        model = self.snapshot.find_model(name)
        if model and (model.workers or model.deployments):
            return model.unready_reason
        # A worker's models are unknown until its engine is up.
        if (model or not self.entries) and self._has_unprobed_workers:
            return "no worker that has finished registering serves it, and others are still starting"
        return None

    def _is_served(self, model_id: str) -> bool:
        entry, model = self.entries.get(model_id), self.snapshot.models.get(model_id)
        return bool((entry and entry.has_ready) or (model and model.scales_from_zero))

    def _is_allowed(self, name: str, allowed: Sequence[str]) -> bool:
        return not allowed or self.resolve(name) in map(self.resolve, allowed)
