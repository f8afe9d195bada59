"""What applying a desired fleet would change."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field

from msgspec.structs import replace

from corral.domain import harm
from corral.domain.address import parse_address
from corral.domain.deployment_specs import DeploymentSpec
from corral.domain.errors import InvalidRequest
from corral.domain.routes import Route
from corral.domain.snapshot import Snapshot
from corral.domain.specs import API_SOURCE, FLAGS_SOURCE, POLICY_LABEL, ModelSettings, WorkerSpec, check_api_key
from corral.domain.workers import Worker
from corral.fleetfile.consistency import alias_conflicts, missing_partner_roles
from corral.fleetfile.diff import (
    HIDDEN,
    DeclarationChange,
    Diff,
    FieldChange,
    ModelChange,
    UnreadyWorker,
    WorkerChange,
    changed_fields,
)
from corral.fleetfile.format import DesiredFleet, DesiredWorker
from corral.fleetfile.ownership import Options, setting_name
from corral.fleetfile.problems import InvalidFleet, Place, Problem
from corral.fleetfile.route_planning import RoutePlanner


@dataclass(frozen=True)
class Registry:
    snapshot: Snapshot
    being_removed: Collection[str]
    model_sources: Mapping[str, str]
    route_sources: Mapping[str, str] = field(default_factory=dict)


@dataclass
class Upsert:
    spec: WorkerSpec
    api_key: str | None
    api_key_env: str | None
    adopts: bool = False
    probes: bool = False


@dataclass
class Plan:
    diff: Diff = field(default_factory=Diff)
    #: By URL.
    upserts: dict[str, Upsert] = field(default_factory=dict)
    models: dict[str, ModelSettings] = field(default_factory=dict)
    #: In these two, None removes one.
    routes: dict[str, Route | None] = field(default_factory=dict)
    deployments: dict[str, DeploymentSpec | None] = field(default_factory=dict)
    #: By id, the listed workers that have failed, each as it would be stored again.
    failed: dict[str, Upsert] = field(default_factory=dict)

    def retry_failed(self) -> None:
        for unready in self.diff.unready:
            if upsert := self.failed.get(unready.worker_id):
                unready.is_retried = upsert.probes = True
                self.upserts[upsert.spec.url] = upsert


def plan(
    desired: DesiredFleet, registry: Registry, options: Options, deployments: Sequence[DeclarationChange] = ()
) -> Plan:
    """Raises InvalidFleet with every problem, including those found while parsing. `deployments` are planned apart."""
    planner = _Planner(registry, options, list(desired.problems))
    result, problems = planner.result, planner.problems
    result.diff.deployments = list(deployments)
    for change in deployments:
        result.deployments[change.id] = None if change.action == "remove" else desired.deployments[change.id][0]
    current = {parse_address(w.spec.url).identity: w.desired for w in registry.snapshot.workers.values()}
    staying = {identity: w for identity, w in current.items() if w.id not in registry.being_removed}
    for identity, wanted in desired.workers.items():
        planner.listed_worker(wanted, current.get(identity))
    for identity, worker in staying.items():
        if identity not in desired.workers:
            planner.unlisted_worker(worker, identity)
    planner.models(desired)
    planner.routes(desired)
    planner.check_harm()

    problems += missing_partner_roles(desired, staying, options.source)
    problems += alias_conflicts(desired, registry.snapshot, result.models, options)
    removes_deployment = None in result.deployments.values()
    would_prune = result.diff.removed or result.models.keys() - desired.models.keys() or removes_deployment
    if would_prune and not (desired.workers or desired.deployments or problems):
        problems.append(Problem(Place(None), "The file lists no workers, so it will not prune. Remove them by name"))
    if problems:
        raise InvalidFleet(problems)
    return result


class _Planner:
    def __init__(self, registry: Registry, options: Options, problems: list[Problem]) -> None:
        self.result, self.problems = Plan(), problems
        self._registry, self._options, self._diff = registry, options, self.result.diff

    def listed_worker(self, wanted: DesiredWorker, worker: Worker | None) -> None:
        try:
            upsert = _upsert(wanted, worker, self._options)
        except InvalidRequest as error:
            self.problems.append(Problem(wanted.key_place, error.message))
            return
        fields, url = _changes(upsert, worker), upsert.spec.url
        if worker and worker.id in self._registry.being_removed:
            fields["removal"] = FieldChange("under way", "called off")
        elif worker and worker.drain_cause == "pruned":
            fields["removal"] = FieldChange("unfinished", "called off")
        elif worker:
            fields |= self._claim(url, worker.source, wanted.place, is_changed=bool(fields))
            upsert.adopts = "owner" in fields
            if self._options.may_adopt(worker.source) and not upsert.adopts:
                self._diff.adoptable.append(WorkerChange(url, worker.id, {}))
            self._record_if_unready(worker, upsert)
        if worker and not fields:
            self._diff.unchanged += 1
            return
        change = WorkerChange(url, worker.id if worker else None, fields)
        (self._diff.changed if worker else self._diff.added).append(change)
        self.result.upserts[url] = upsert

    def unlisted_worker(self, worker: Worker, identity: str) -> None:
        change, options = WorkerChange(worker.spec.url, worker.id, {}), self._options
        if worker.source != options.source or (identity in options.spared and options.source == FLAGS_SOURCE):
            self._diff.others += 1
            if worker.source in (API_SOURCE, FLAGS_SOURCE):
                self._diff.strays.append(change)
        elif options.prune and identity not in options.spared:
            self._diff.removed.append(change)
        else:
            self._diff.unlisted.append(change)

    def models(self, desired: DesiredFleet) -> None:
        for name, source in self._registry.model_sources.items():
            if name in desired.models or self._kept(name, ModelSettings()) == self._registry.snapshot.settings_of(name):
                continue
            if self._options.prunes(setting_name("model", name), source, self._diff.unlisted_settings):
                self._model(name, ModelSettings(), Place(None))
        for name, (settings, place) in desired.models.items():
            self._model(name, settings, place)

    def routes(self, desired: DesiredFleet) -> None:
        snapshot = self._registry.snapshot
        if not (desired.routes or snapshot.routes):
            return
        planner = RoutePlanner(desired, snapshot, self._diff, self.problems)
        self.result.routes = planner.changes(self._registry.route_sources, self._options)
        added = [self.result.upserts[one.url].spec for one in self._diff.added]
        planner.check(harm.changed(snapshot, self._change()), added)

    def check_harm(self) -> None:
        diff = self._diff
        if diff.is_empty:
            return
        if found := harm.check(self._registry.snapshot, self._change()):
            has_new_replicas = any(one.action != "remove" for one in diff.deployments)
            unless = ", unless a new worker serves it" if diff.added or has_new_replicas else ""
            diff.warning = f"This leaves {found} with no ready worker{unless}"
            diff.unserved = [*found.models, *found.aliases, *found.routes]

    def _change(self) -> harm.Change:
        specs = {one.worker_id: self.result.upserts[one.url].spec for one in self._diff.changed if one.worker_id}
        removed = [one.worker_id for one in self._diff.removed if one.worker_id]
        return harm.Change((), removed, specs, self.result.models, self.result.routes, self.result.deployments)

    def _model(self, name: str, settings: ModelSettings, place: Place) -> None:
        settings = self._kept(name, settings)
        fields = changed_fields(self._registry.snapshot.settings_of(name), settings)
        if source := self._registry.model_sources.get(name):
            fields |= self._claim(f"the model {name}", source, place, is_changed=bool(fields))
        if fields:
            self._diff.models.append(ModelChange(name, fields))
            self.result.models[name] = settings

    def _kept(self, name: str, settings: ModelSettings) -> ModelSettings:
        """If the file names no policy, one that a worker's label set is kept."""
        model = self._registry.snapshot.models.get(name)
        if model and not settings.policy:
            policy = model.settings.policy
            if any(worker.spec.labels.get(POLICY_LABEL) == policy for worker in model.workers):
                return replace(settings, policy=policy)
        return settings

    def _claim(self, name: str, source: str, place: Place, *, is_changed: bool) -> dict[str, FieldChange]:
        try:
            return self._options.claim(name, source, is_changed=is_changed)
        except InvalidRequest as error:
            self.problems.append(Problem(place, error.message))
            return {}

    def _record_if_unready(self, worker: Worker, upsert: Upsert) -> None:
        if has_failed := worker.lifecycle == "failed" or worker.has_failed_model_change:
            self.result.failed[worker.id] = upsert
        if has_failed or worker.status != "ready":
            reason = worker.last_error or worker.drain_reason
            self._diff.unready.append(UnreadyWorker(worker.spec.url, worker.id, worker.status, reason))


def _upsert(wanted: DesiredWorker, worker: Worker | None, options: Options) -> Upsert:
    spec, name = wanted.spec, wanted.api_key_env
    if worker and options.source == FLAGS_SOURCE:
        # Flags set only the URL, role and bootstrap port, so the other fields are kept.
        kept = replace(worker.spec, url=spec.url, worker_type=spec.worker_type, bootstrap_port=spec.bootstrap_port)
        return Upsert(kept, worker.api_key, worker.api_key_env)
    if name is None:
        # A key that was set through the REST API is kept; one that came from a file is removed.
        return Upsert(spec, worker.api_key if worker and not worker.api_key_env else None, None)
    if name.startswith("CORRAL_"):
        raise InvalidRequest(f"{name} may be one of Corral's own secrets; use a variable with another prefix")
    if options.variables is None:
        return Upsert(spec, worker.api_key if worker else None, name)
    stored = worker.api_key if worker and worker.api_key_env == name else None
    if not (api_key := options.variables.get(name, "").strip() or stored):
        raise InvalidRequest(f"the environment variable {name} is not set")
    check_api_key(api_key, f"the value of {name}")
    return Upsert(spec, api_key, name)


def _changes(upsert: Upsert, worker: Worker | None) -> dict[str, FieldChange]:
    before = worker.spec if worker else WorkerSpec(upsert.spec.url)
    fields = {} if before == upsert.spec else changed_fields(before, upsert.spec)
    old_key, old_variable = (worker.api_key, worker.api_key_env) if worker else (None, None)
    if old_variable != upsert.api_key_env:
        fields["api_key_env"] = FieldChange(old_variable, upsert.api_key_env)
    if worker and old_key != upsert.api_key:
        fields["api_key"] = FieldChange(old_key and HIDDEN, upsert.api_key and HIDDEN)
    return fields
