"""The whole fleet at one revision. Routers and the API read nothing else."""

from collections import defaultdict
from collections.abc import Container, Mapping
from dataclasses import dataclass, field
from functools import cached_property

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
        regular = [worker for worker in self.workers if worker.spec.worker_type == "regular"]
        if not regular and not by_group:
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

    @cached_property
    def inference_keys(self) -> list[Key]:
        return [key for key in self.keys.values() if key.role == "inference"]

    @cached_property
    def revoked_key_ids(self) -> set[str]:
        return {key.id for key in self.keys.values() if key.revoked_at is not None}

    @cached_property
    def models(self) -> dict[str, Model]:
        members: dict[str, list[Worker]] = defaultdict(list, {name: [] for name in self.model_settings})
        for worker in self.workers.values():
            for model_id in worker.model_ids:
                members[model_id].append(worker)
        return {
            model_id: Model(model_id, self.settings_of(model_id), tuple(workers), self.failing)
            for model_id, workers in sorted(members.items())
        }

    @cached_property
    def aliases(self) -> dict[str, str]:
        """Alias to model id. A served model's own name wins, then the model's aliases, then a worker's."""
        aliases = {
            alias: model.id
            for worker in sorted(self.workers.values(), key=lambda worker: worker.lifecycle == "active")
            for model in worker.models or worker.spec.models
            for alias in model.aliases
        }
        aliases |= {a: model_id for model_id, settings in self.model_settings.items() for a in settings.aliases}
        served = {model.id for model in self.models.values() if model.workers}
        return {alias: model_id for alias, model_id in aliases.items() if alias not in served}

    def find_model(self, name: str) -> Model | None:
        return self.models.get(self.aliases.get(name, name))

    def find_route(self, name: str) -> Route | None:
        """A model's name or alias wins, should a worker bring it after the route was made, until that is drained."""
        if (route := self.routes.get(name)) is None:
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
            model = self.find_model(name)
            return model.unready_reason if model else f"no worker serves the model {name!r}"
        behind = self.models_behind(name)
        reasons = [self.models[one].unready_reason if one in self.models else "it has no workers" for one in behind]
        if not all(reasons):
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
