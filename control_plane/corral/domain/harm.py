"""Which models, aliases and routes a change would leave unserved. Plans, edits, drains and the UI all ask here."""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field, replace

import msgspec

from corral.domain.deployment_specs import DeploymentSpec, most_replicas
from corral.domain.routes import Route
from corral.domain.snapshot import Model, Snapshot
from corral.domain.specs import ROLES, Maintenance, ModelSettings, Role, WorkerSpec
from corral.domain.workers import ServedModel, Worker


@dataclass(frozen=True)
class Change:
    """Workers are named by their ids."""

    drained: Collection[str] = ()
    removed: Collection[str] = ()
    specs: Mapping[str, WorkerSpec] = field(default_factory=dict)
    model_settings: Mapping[str, ModelSettings] = field(default_factory=dict)
    #: In these two, None removes one.
    routes: Mapping[str, Route | None] = field(default_factory=dict)
    deployments: Mapping[str, DeploymentSpec | None] = field(default_factory=dict)


@dataclass(frozen=True)
class Harm:
    models: list[str]
    aliases: list[str]
    #: Of models that are still served, each role that has no ready worker left, as `MODEL (ROLE)`.
    roles: list[str]
    routes: list[str]

    def __bool__(self) -> bool:
        return bool(self.models or self.aliases or self.roles or self.routes)

    def __str__(self) -> str:
        names = [*(f"the alias {alias}" for alias in self.aliases), *(f"the route {name}" for name in self.routes)]
        return ", ".join([*self.models, *self.roles, *names])


def check(snapshot: Snapshot, change: Change) -> Harm:
    """A worker whose circuit is open cannot be counted on, but a model that has only such workers can still be lost."""
    after = changed(snapshot, change)
    lost = _served_names(snapshot) - _served_names(after)
    if snapshot.failing:
        lost |= _served_names(replace(snapshot, failing=())) - _served_names(replace(after, failing=()))
    roles = [
        f"{model.id} ({role})"
        for model in snapshot.models.values()
        for role in ROLES
        if role != "regular" and model.id not in lost and model.serving_ids(role)
        if not (model.id in after.models and after.models[model.id].serving_ids(role))
    ]
    routes = set(filter(snapshot.find_route, lost))
    lost -= routes
    return Harm(sorted(lost - snapshot.aliases.keys()), sorted(lost & snapshot.aliases.keys()), roles, sorted(routes))


def warning(snapshot: Snapshot, change: Change) -> str | None:
    return f"This leaves {found} with no ready worker" if (found := check(snapshot, change)) else None


def deployment_warning(snapshot: Snapshot, name: str, spec: DeploymentSpec | None) -> str | None:
    """Of a spec that gives a role no replicas, or with None of the deployment's removal."""
    return warning(snapshot, Change(deployments={name: spec}))


def drain_warning(snapshot: Snapshot, worker: Worker, *, removes: bool = False) -> str | None:
    if worker.status != "ready":
        return None
    found = check(snapshot, Change(removed={worker.id}) if removes else Change(drained={worker.id}))
    return f"{worker.spec.url} is the last ready {worker.spec.worker_type} worker of {found}" if found else None


def maintenance_warning(snapshot: Snapshot, wanted: Maintenance) -> str | None:
    return bulk_warning(snapshot, snapshot.select(wanted), wanted.max_unavailable) if wanted.action == "drain" else None


def bulk_warning(snapshot: Snapshot, ids: Iterable[str], at_a_time: int | None) -> str | None:
    """At worst, all of a role's workers that the limit allows are out together."""
    leaving = set(ids)
    if at_a_time:
        groups = (_counted_on(model, role) for model in snapshot.models.values() for role in ROLES)
        leaving = {one for group in groups if len(group) <= at_a_time and group <= leaving for one in group}
    found = check(snapshot, Change(drained=leaving))
    return f"This can leave {found} with no ready worker" if found else None


def _counted_on(model: Model, role: Role) -> set[str]:
    return model.serving_ids(role) or {worker.id for worker in model.ready_workers(role)}


def _served_names(snapshot: Snapshot) -> set[str]:
    idle = {model.id for model in snapshot.models.values() if model.scales_from_zero and not model.workers}
    models = idle | {model.id for model in snapshot.models.values() if not model.unready_reason}
    aliases = {alias for alias, model_id in snapshot.aliases.items() if model_id in models}
    return models | aliases | {name for name in snapshot.routes if not snapshot.unready_reason(name)}


def changed(snapshot: Snapshot, change: Change) -> Snapshot:
    """The fleet as it would be."""
    workers = dict(snapshot.workers)
    for worker_id in workers.keys() & change.specs.keys():
        workers[worker_id] = _with_spec(workers[worker_id], change.specs[worker_id])
    for worker_id in workers.keys() & change.drained:
        workers[worker_id] = replace(workers[worker_id], lifecycle="draining")
    for worker_id in change.removed:
        workers.pop(worker_id, None)
    deployments = dict(snapshot.deployments)
    for name, spec in change.deployments.items():
        emptied = {role for role, one in spec.by_role.items() if not most_replicas(one.replicas)} if spec else {*ROLES}
        own = [one for one in workers.values() if one.replica_of and one.replica_of.deployment == name]
        for worker in (one for one in own if one.spec.worker_type in emptied):
            del workers[worker.id]
        if name in deployments and emptied - {"encode"}:
            deployments[name] = msgspec.structs.replace(deployments[name], scales_from_zero=False)
    settings = {**snapshot.model_settings, **change.model_settings}
    # Empty settings are not stored.
    settings = {name: one for name, one in settings.items() if one != ModelSettings()}
    routes = {name: route for name, route in {**snapshot.routes, **change.routes}.items() if route}
    return replace(snapshot, workers=workers, model_settings=settings, routes=routes, deployments=deployments)


def _with_spec(worker: Worker, spec: WorkerSpec) -> Worker:
    """As it will be if its probe passes."""
    if worker.facts is None or spec.models == worker.spec.models:
        return replace(worker, spec=spec)
    named = tuple(ServedModel(model.id, model.id, model.aliases) for model in spec.models)
    own = tuple(ServedModel(model.engine_name, model.engine_name) for model in worker.models)
    return replace(worker, spec=spec, facts=msgspec.structs.replace(worker.facts, models=named or own))
