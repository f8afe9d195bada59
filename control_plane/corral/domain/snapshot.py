"""The whole fleet at one revision. Routers and the API read nothing else."""

from collections import defaultdict
from collections.abc import Container, Mapping
from dataclasses import dataclass, field
from functools import cached_property

from corral.domain.deployments import DeploymentRouting
from corral.domain.errors import NotFound
from corral.domain.groups import DisaggregationGroup, explain_absence, form_groups
from corral.domain.keys import Key
from corral.domain.routes import MAX_ROUTE_DEPTH, Route
from corral.domain.specs import ModelSettings, Role, WorkerSelection
from corral.domain.workers import ToolFormatFound, Worker

_MODELS_EXPLAINED = 5


@dataclass(frozen=True)
class Model:
    id: str
    settings: ModelSettings
    workers: tuple[Worker, ...]
    failing: Container[str] = ()
    #: Those that serve it, or are to.
    deployments: tuple[DeploymentRouting, ...] = ()

    @property
    def scales_from_zero(self) -> bool:
        return any(one.scales_from_zero for one in self.deployments)

    @property
    def is_available(self) -> bool:
        """Whether a request would be served, if need be after a replica has started."""
        return self.unready_reason is None or self.scales_from_zero

    def ready_workers(self, role: Role) -> list[Worker]:
        return [w for w in self.workers if w.spec.worker_type == role and w.status == "ready"]

    def serving_ids(self, role: Role) -> set[str]:
        return {worker.id for worker in self.ready_workers(role) if worker.id not in self.failing}

    @property
    def tool_formats(self) -> list[ToolFormatFound]:
        """More than one if its workers differ in their templates or parsers."""
        found = (worker.facts.tool_formats.get(self.id) for worker in self.workers if worker.facts)
        return list(dict.fromkeys(filter(None, found)))

    @cached_property
    def groups(self) -> list[DisaggregationGroup]:
        return form_groups(self.workers)

    @cached_property
    def unready_reason(self) -> str | None:
        if self.serving_ids("regular"):
            return None
        by_group = {group.key: group.unready_reason(self.failing) for group in self.groups}
        if not all(by_group.values()):
            return None
        if absences := [one.absence for one in self.deployments if one.absence]:
            return "; ".join(absences)
        regular = [worker for worker in self.workers if worker.spec.worker_type == "regular"]
        if not regular and not by_group:
            if self.deployments:
                return "its replicas are starting"
            return "no worker has finished registering" if self.workers else "it has no workers"
        reasons = [explain_absence(regular, "regular")] if regular else []
        return "; ".join([*reasons, *(f"on {key}, {reason}" for key, reason in by_group.items())])


@dataclass(frozen=True)
class Snapshot:
    revision: int = 0
    workers: Mapping[str, Worker] = field(default_factory=dict)
    model_settings: Mapping[str, ModelSettings] = field(default_factory=dict)
    #: By hash.
    keys: Mapping[str, Key] = field(default_factory=dict)
    #: The workers whose circuit is not closed. Routers keep their own, so only views for operators fill this in.
    failing: Container[str] = ()
    #: Tells this revision from another that gets its number after a restore.
    stamp: str | None = None
    #: How often this process has found that the database lost what it had read.
    rollbacks: int = field(default=0, compare=False)
    routes: Mapping[str, Route] = field(default_factory=dict)
    deployments: Mapping[str, DeploymentRouting] = field(default_factory=dict)

    @cached_property
    def inference_keys(self) -> list[Key]:
        return [key for key in self.keys.values() if key.role == "inference"]

    @cached_property
    def revoked_key_ids(self) -> set[str]:
        return {key.id for key in self.keys.values() if key.revoked_at is not None}

    @cached_property
    def models(self) -> dict[str, Model]:
        deployed: dict[str, list[DeploymentRouting]] = {}
        for deployment in self.deployments.values():
            for model_id in deployment.models:
                deployed.setdefault(model_id, []).append(deployment)
        members: dict[str, list[Worker]] = defaultdict(list, {name: [] for name in (*self.model_settings, *deployed)})
        for worker in self.workers.values():
            for model_id in worker.model_ids:
                members[model_id].append(worker)
        return {
            model_id: Model(
                model_id, self.settings_of(model_id), (*workers,), self.failing, (*deployed.get(model_id, ()),)
            )
            for model_id, workers in sorted(members.items())
        }

    @cached_property
    def held_models(self) -> frozenset[str]:
        """Those whose requests wait for a replica, if they find none."""
        return frozenset(name for one in self.deployments.values() if one.holds_requests for name in one.models)

    def canary_percent(self, worker: Worker) -> float | None:
        """None unless it is a replica of a revision that has not been promoted. It then gets only this share."""
        replica = worker.replica_of
        deployment = self.deployments.get(replica.deployment) if replica else None
        if not (replica and deployment) or replica.template in deployment.promoted:
            return None
        return deployment.canary_percent if replica.template == deployment.canary else 0.0

    @cached_property
    def aliases(self) -> dict[str, str]:
        """Alias to model id. A served model's name wins, then its aliases, a worker's, and a deployment's name."""
        aliases = {
            name: one.models[0]
            for name, one in self.deployments.items()
            if one.models and not one.route and name not in self.routes
        }
        aliases |= {
            alias: model.id
            for worker in sorted(self.workers.values(), key=lambda worker: worker.lifecycle == "active")
            for model in worker.models or worker.spec.models
            for alias in model.aliases
        }
        aliases |= {a: model_id for model_id, settings in self.model_settings.items() for a in settings.aliases}
        served = {model.id for model in self.models.values() if model.workers or model.deployments}
        return {alias: model_id for alias, model_id in aliases.items() if alias not in served}

    def find_model(self, name: str) -> Model | None:
        return self.models.get(self.aliases.get(name, name))

    @cached_property
    def all_routes(self) -> dict[str, Route]:
        """With the name of each deployment whose rollout is changing its model."""
        return {name: one.route for name, one in self.deployments.items() if one.route} | dict(self.routes)

    def find_route(self, name: str) -> Route | None:
        """A model's name or alias wins, should a worker bring it after the route was made, until that is drained."""
        if (route := self.all_routes.get(name)) is None:
            return None
        model = self.find_model(name)
        return None if model and not all(worker.is_out_of_service for worker in model.workers) else route

    def require_route(self, name: str) -> Route:
        if name not in self.routes:
            raise NotFound(f"No route is named {name[:200]!r}", code="route_not_found")
        return self.routes[name]

    def models_behind(self, name: str) -> list[str]:
        """The ids of the models that a request for this name can reach, whether or not they have workers."""
        found: dict[str, None] = {}
        names = {name: None}
        for _ in range(MAX_ROUTE_DEPTH + 1):
            routes = {one: self.find_route(one) for one in names}
            found |= {self.aliases.get(one, one): None for one, route in routes.items() if route is None}
            names = {one: None for route in routes.values() if route for one in (*route.sides, *route.fallback)}
        return list(found)

    def unready_reason(self, name: str) -> str | None:
        """Of a model, an alias or a route. None if it can be served."""
        if self.find_route(name) is None:
            if (model := self.find_model(name)) is None:
                return f"no worker serves the model {name!r}"
            return None if model.is_available else model.unready_reason
        behind = self.models_behind(name)
        reasons = [self.models[one].unready_reason if one in self.models else "it has no workers" for one in behind]
        if any(self.models[one].is_available for one in behind if one in self.models):
            return None
        explained = [f"{one}: {reason}" for one, reason in zip(behind[:_MODELS_EXPLAINED], reasons, strict=False)]
        return "; ".join(explained) or "it leads to no model"

    def require_model(self, name: str) -> Model:
        model = self.find_model(name)
        if model is None:
            raise NotFound(f"No worker serves a model named {name!r}", code="model_not_found")
        return model

    def settings_of(self, model_id: str) -> ModelSettings:
        return self.model_settings.get(model_id) or ModelSettings()

    def aliases_of(self, model_id: str) -> list[str]:
        return sorted(alias for alias, target in self.aliases.items() if target == model_id)

    def select(self, wanted: WorkerSelection) -> list[str]:
        named = self.workers.keys() if wanted.worker_ids is None else set(wanted.worker_ids)
        in_pool = (w for w in self.workers.values() if w.id in named and wanted.pool in (None, w.spec.pool))
        return [worker.id for worker in in_pool if wanted.labels.items() <= worker.spec.labels.items()]
