"""What applying a desired fleet would change."""

from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Literal

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from corral.domain.address import parse_address
from corral.domain.errors import InvalidRequest
from corral.domain.snapshot import Snapshot
from corral.domain.specs import FLAGS_SOURCE, POLICY_LABEL, ModelSettings, Role, WorkerSpec, check_api_key
from corral.domain.workers import Worker
from corral.fleetfile.format import DesiredFleet, DesiredWorker
from corral.fleetfile.problems import InvalidFleet, Place, Problem

_PARTNERS: dict[Role, tuple[Role, ...]] = {
    "encode": ("prefill", "decode"),
    "prefill": ("decode",),
    "decode": ("prefill",),
}
HIDDEN = "(hidden)"


class FieldChange(Struct):
    old: Any
    new: Any


class WorkerChange(Struct):
    url: str
    worker_id: str | None
    fields: dict[str, FieldChange]


class ModelChange(Struct):
    id: str
    fields: dict[str, FieldChange]


class DeclarationChange(Struct):
    """Of a workflow or a notification."""

    id: str
    action: Literal["add", "change", "remove"]
    fields: dict[str, FieldChange]


class Diff(Struct):
    added: list[WorkerChange] = []
    changed: list[WorkerChange] = []
    removed: list[WorkerChange] = []
    #: Workers that only pruning would remove.
    unlisted: list[WorkerChange] = []
    unchanged: int = 0
    #: Unlisted workers that came from another source, and so stay.
    others: int = 0
    models: list[ModelChange] = []
    warning: str | None = None
    workflows: list[DeclarationChange] = []
    notifications: list[DeclarationChange] = []

    @property
    def is_empty(self) -> bool:
        return not (self.added or self.changed or self.removed or self.models or self.workflows or self.notifications)


@dataclass(frozen=True)
class Registry:
    snapshot: Snapshot
    being_removed: Collection[str]
    model_sources: Mapping[str, str]
    #: Address identities that must not be pruned.
    spared: Collection[str] = ()


@dataclass(frozen=True)
class Upsert:
    spec: WorkerSpec
    api_key: str | None
    api_key_env: str | None


@dataclass(frozen=True)
class Plan:
    diff: Diff
    upserts: list[Upsert]
    models: dict[str, ModelSettings]


def plan(desired: DesiredFleet, registry: Registry, source: str, variables: Mapping[str, str], *, prune: bool) -> Plan:
    """Raises InvalidFleet with every problem, including those found while parsing."""
    problems, result = list(desired.problems), Plan(Diff(), [], {})
    current = {parse_address(w.spec.url).identity: w.desired for w in registry.snapshot.workers.values()}
    for identity, wanted in desired.workers.items():
        worker = current.get(identity)
        try:
            upsert = _upsert(wanted, worker, source, variables)
        except InvalidRequest as error:
            problems.append(Problem(wanted.key_place, error.message))
        else:
            _plan_worker(result, upsert, worker, registry)

    for identity, worker in current.items():
        if identity in desired.workers or worker.id in registry.being_removed:
            continue
        if worker.source != source or identity in registry.spared:
            result.diff.others += 1
        else:
            changes = result.diff.removed if prune else result.diff.unlisted
            changes.append(WorkerChange(worker.spec.url, worker.id, {}))
    result.diff.warning = _warning(result.diff, registry.snapshot)
    _plan_models(result, desired, registry, source, prune)

    staying = {identity: w for identity, w in current.items() if w.id not in registry.being_removed}
    problems += _missing_partner_roles(desired, staying, source)
    problems += _alias_conflicts(desired, registry, result.models)
    would_prune = result.diff.removed or result.models.keys() - desired.models.keys()
    if would_prune and not desired.workers and not problems:
        problems.append(Problem(Place(None), "The file lists no workers, so it will not prune. Remove them by name"))
    if problems:
        raise InvalidFleet(problems)
    return result


def changed_fields(old: Any, new: Any, path: str = "") -> dict[str, FieldChange]:
    """By dotted path, as in `labels.zone`."""
    old, new = msgspec.to_builtins(old), msgspec.to_builtins(new)
    if not (isinstance(old, dict) and isinstance(new, dict)):
        return {} if old == new else {path: FieldChange(old, new)}
    changes: dict[str, FieldChange] = {}
    for name in old | new:
        if old.get(name) != new.get(name):
            changes |= changed_fields(old.get(name), new.get(name), f"{path}.{name}" if path else name)
    return changes


def _warning(diff: Diff, snapshot: Snapshot) -> str | None:
    leaving = [*diff.removed, *(change for change in diff.changed if "worker_type" in change.fields)]
    exposed = snapshot.exposed_by({change.worker_id for change in leaving if change.worker_id}) if leaving else ""
    unless = ", unless a new worker serves it" if diff.added else ""
    return f"This leaves {exposed} with no ready worker{unless}" if exposed else None


def _upsert(wanted: DesiredWorker, worker: Worker | None, source: str, variables: Mapping[str, str]) -> Upsert:
    spec, name = wanted.spec, wanted.api_key_env
    if worker and source == FLAGS_SOURCE:
        # Flags set only the URL, role and bootstrap port, so the other fields are kept.
        kept = replace(worker.spec, url=spec.url, worker_type=spec.worker_type, bootstrap_port=spec.bootstrap_port)
        return Upsert(kept, worker.api_key, worker.api_key_env)
    if name is None:
        # A key that was set through the REST API is kept; one that came from a file is removed.
        return Upsert(spec, worker.api_key if worker and not worker.api_key_env else None, None)
    if name.startswith("CORRAL_"):
        raise InvalidRequest(f"{name} may be one of Corral's own secrets; use a variable with another prefix")
    api_key = variables.get(name, "").strip() or (worker.api_key if worker and worker.api_key_env == name else None)
    if not api_key:
        raise InvalidRequest(f"the environment variable {name} is not set")
    check_api_key(api_key, f"the value of {name}")
    return Upsert(spec, api_key, name)


def _plan_worker(result: Plan, upsert: Upsert, worker: Worker | None, registry: Registry) -> None:
    before = worker.spec if worker else WorkerSpec(upsert.spec.url)
    fields = {} if before == upsert.spec else changed_fields(before, upsert.spec)
    old_key, old_variable = (worker.api_key, worker.api_key_env) if worker else (None, None)
    if old_variable != upsert.api_key_env:
        fields["api_key_env"] = FieldChange(old_variable, upsert.api_key_env)
    if worker and old_key != upsert.api_key:
        fields["api_key"] = FieldChange(old_key and HIDDEN, upsert.api_key and HIDDEN)
    if worker and worker.id in registry.being_removed:
        fields["removal"] = FieldChange("under way", "called off")
    if worker and not fields:
        result.diff.unchanged += 1
        return
    change = WorkerChange(upsert.spec.url, worker.id if worker else None, fields)
    (result.diff.changed if worker else result.diff.added).append(change)
    result.upserts.append(upsert)


def _plan_models(result: Plan, desired: DesiredFleet, registry: Registry, source: str, prune: bool) -> None:
    own = [name for name, owner in registry.model_sources.items() if owner == source and prune]
    wanted = dict.fromkeys(own, ModelSettings()) | {name: settings for name, (settings, _) in desired.models.items()}
    for name, settings in wanted.items():
        stored, model = registry.snapshot.model_settings.get(name, ModelSettings()), registry.snapshot.models.get(name)
        # If the file names no policy, one that a worker's label set is kept.
        workers = model.workers if model else ()
        if not settings.policy and any(w.spec.labels.get(POLICY_LABEL) == stored.policy for w in workers):
            settings = replace(settings, policy=stored.policy)
        if fields := changed_fields(stored, settings):
            result.diff.models.append(ModelChange(name, fields))
            result.models[name] = settings


def _missing_partner_roles(desired: DesiredFleet, current: Mapping[str, Worker], source: str) -> Iterator[Problem]:
    # An export must be valid input, so a role that already lacks its partner, or has another source, is exempt.
    new, own, present = set(), set(), {(worker.spec.pool, worker.spec.worker_type) for worker in current.values()}
    for identity, wanted in desired.workers.items():
        key, worker = (wanted.spec.pool, wanted.spec.worker_type), current.get(identity)
        if worker is None or worker.spec.worker_type != key[1]:
            new.add(key)
        elif worker.source == source:
            own.add(key)
    for pool, role_sets in desired.role_sets.items():
        for role, place in role_sets.items():
            missing = [partner for partner in _PARTNERS.get(role, ()) if partner not in role_sets]
            loses_partner = (pool, role) in own and any((pool, partner) in present for partner in missing)
            if missing and ((pool, role) in new or (pool, role) not in present or loses_partner):
                yield Problem(place, f"{role} workers need {' and '.join(missing)} workers in the same pool")


def _alias_conflicts(
    desired: DesiredFleet, registry: Registry, changed: Mapping[str, ModelSettings]
) -> Iterator[Problem]:
    after = {**registry.snapshot.model_settings, **changed}
    owners = {alias: name for name in after.keys() - changed.keys() for alias in after[name].aliases}
    owners |= {model.id: model.id for model in registry.snapshot.models.values() if model.workers}
    owners |= {name: name for name in desired.models}
    for name, (settings, place) in desired.models.items():
        for alias in settings.aliases if name in changed else ():
            owner = owners.setdefault(alias, name)
            if owner != name or alias == name:
                yield Problem(place, f"the alias {alias!r} already names the model {owner}")
