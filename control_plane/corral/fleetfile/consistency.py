"""The problems of a desired fleet that show only beside the registry."""

from collections.abc import Iterator, Mapping

from corral.domain.snapshot import Snapshot
from corral.domain.specs import ModelSettings, Role
from corral.domain.workers import Worker
from corral.fleetfile.format import DesiredFleet
from corral.fleetfile.ownership import Options
from corral.fleetfile.problems import Problem

_PARTNERS: dict[Role, tuple[Role, ...]] = {
    "encode": ("prefill", "decode"),
    "prefill": ("decode",),
    "decode": ("prefill",),
}


def missing_partner_roles(desired: DesiredFleet, current: Mapping[str, Worker], source: str) -> Iterator[Problem]:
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


def alias_conflicts(
    desired: DesiredFleet, snapshot: Snapshot, changed: Mapping[str, ModelSettings], options: Options
) -> Iterator[Problem]:
    after = {**snapshot.model_settings, **changed}
    owners = {alias: name for name in after.keys() - changed.keys() for alias in after[name].aliases}
    of_rivals = (model for one in snapshot.workers.values() if options.rivals(one.source) for model in one.spec.models)
    owners = {alias: model.id for model in of_rivals for alias in model.aliases} | owners
    owners |= {model.id: model.id for model in snapshot.models.values() if model.workers}
    owners |= {name: name for name in desired.models}
    for name, (settings, place) in desired.models.items():
        for alias in settings.aliases if name in changed else ():
            owner = owners.setdefault(alias, name)
            if owner != name or alias == name:
                yield Problem(place, f"the alias {alias!r} already names the model {owner}")
