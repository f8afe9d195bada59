"""Whether the workers that an apply removes, and the aliases and routes that it moves, have replacements that serve."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace

from corral.domain import harm
from corral.domain.snapshot import Model, Snapshot
from corral.domain.specs import FLAGS_SOURCE, ModelSettings
from corral.domain.workers import Worker

_NAMED = 3


@dataclass(frozen=True)
class Hold:
    """Why a change cannot be made yet."""

    reason: str
    #: Whether a job is still at work on some replacement.
    may_clear: bool


@dataclass(frozen=True)
class Intent:
    """What an apply asked for, besides its removals."""

    source: str
    #: The ids of the workers that it added, and the URLs of those among them that someone has since removed.
    new: Collection[str]
    missing: Sequence[str]
    #: The models that its file has settings for, or that its routes lead to.
    declared: Collection[str]


def held_removals(snapshot: Snapshot, leaving: Collection[str], intent: Intent) -> tuple[set[str], list[Hold]]:
    """Those of the leaving workers that must stay for now."""
    staying = (worker for worker in snapshot.workers.values() if worker.id not in leaving)
    listed = [worker for worker in staying if worker.id in intent.new or worker.source == intent.source]
    unsettled = [
        worker for worker in listed if worker.status != "ready" or worker.staged or worker.id in snapshot.failing
    ]
    added = [worker for worker in listed if worker.id in intent.new]
    held: set[str] = set()
    holds = []
    for model in snapshot.models.values():
        old = [worker for worker in model.workers if worker.id in leaving and worker.lifecycle == "active"]
        if not old:
            continue
        rest = replace(model, workers=tuple(worker for worker in model.workers if worker.id not in leaving))
        awaited = _awaited(model, rest, old, unsettled, intent.new)
        hold = (
            _waiting(f"the old workers of {model.id}", awaited) if awaited else _mismatch(snapshot, rest, added, intent)
        )
        if hold:
            held.update(worker.id for worker in old)
            holds.append(hold)
    return held, holds


def early_alias_moves(snapshot: Snapshot, changes: Mapping[str, ModelSettings]) -> dict[str, tuple[str, str]]:
    """The aliases that would go from a model that is served to one that is not, each with those two."""
    starting = (model for w in snapshot.workers.values() if w.lifecycle != "active" for model in w.spec.models)
    wanted = [
        *((alias, model.id) for model in starting for alias in model.aliases if _drops(snapshot, changes, alias)),
        *((alias, name) for name, settings in changes.items() for alias in settings.aliases),
    ]
    return {
        alias: (current.id, name)
        for alias, name in wanted
        if name not in snapshot.models or snapshot.models[name].unready_reason
        if (current := snapshot.find_model(alias)) and not current.unready_reason
    }


def _drops(snapshot: Snapshot, changes: Mapping[str, ModelSettings], alias: str) -> bool:
    settings = changes.get(snapshot.aliases.get(alias, ""))
    return settings is not None and alias not in settings.aliases


def held_alias(snapshot: Snapshot, alias: str, model_id: str, new: Collection[str]) -> Hold:
    starting = [w for w in snapshot.workers.values() if w.id in new and w.status != "ready" and _may_serve(w, model_id)]
    if starting:
        return _waiting(f"the requests for {alias}", starting)
    return Hold(f"the alias {alias} would move to {model_id}, which no worker serves", may_clear=False)


def held_routes(snapshot: Snapshot, change: harm.Change, moved: Collection[str], new: Collection[str]) -> list[Hold]:
    """A route that is served waits for each new side of its split, or its conversations would go to a fallback."""
    if not moved:
        return []
    after, holds = harm.changed(snapshot, change), []
    starting = [worker for worker in snapshot.workers.values() if worker.id in new and worker.status != "ready"]
    for name, route in change.routes.items():
        if name not in moved or snapshot.unready_reason(name):
            continue
        stored = snapshot.routes.get(name)
        # A route that is removed may leave its name to a model.
        sides = route.sides if route else [name] if after.find_model(name) else []
        unserved = [side for side in sides if after.unready_reason(side) and not (stored and side in stored.sides)]
        models = [model for side in unserved for model in after.models_behind(side)]
        if awaited := [worker for worker in starting if any(_may_serve(worker, model) for model in models)]:
            holds.append(_waiting(f"the requests for {name}", awaited))
        elif unserved and unserved == sides:
            reason = f"the route {name} would move to {', '.join(models)}, which no worker serves"
            holds.append(Hold(reason, may_clear=False))
    return holds


def _awaited(
    model: Model, rest: Model, old: Sequence[Worker], unsettled: Sequence[Worker], new: Collection[str]
) -> list[Worker]:
    """A worker's models are unknown until it has been probed, so its pool and role tell what it is meant to replace."""
    pools, roles = {worker.spec.pool for worker in model.workers}, {worker.spec.worker_type for worker in old}

    def is_awaited(worker: Worker) -> bool:
        is_near = worker.spec.pool in pools or model.id in worker.model_ids
        if worker.staged:
            return is_near
        if not _may_serve(worker, model.id):
            return False
        if rest.unready_reason:
            is_newer = worker.created_at > min(one.created_at for one in old)
            return is_newer or worker.lifecycle == "pending" or model.id in worker.model_ids
        return is_near and worker.id in new and worker.spec.worker_type in roles

    return list(filter(is_awaited, unsettled))


def _mismatch(snapshot: Snapshot, rest: Model, added: Sequence[Worker], intent: Intent) -> Hold | None:
    """No new worker is still to come, and the model would be left unserved."""
    if not rest.unready_reason:
        return None
    if intent.missing:
        return Hold(f"{rest.id} would have no worker, since {intent.missing[0]} was removed", may_clear=False)
    if any(rest.id in worker.model_ids for worker in added):
        return Hold(f"the new workers of {rest.id} cannot serve it: {rest.unready_reason}", may_clear=False)
    known = {(w.spec.pool, name) for w in snapshot.workers.values() if w.id not in intent.new for name in w.model_ids}
    for worker in added:
        is_expected = any(name in intent.declared or (worker.spec.pool, name) in known for name in worker.model_ids)
        # Flags cannot name a model, so a fleet from flags counts as listing every model.
        is_meant = is_expected or worker.spec.models or intent.source == FLAGS_SOURCE
        if rest.id in intent.declared or not is_meant:
            served = ", ".join(worker.model_ids)
            return Hold(f"{rest.id} would have no worker, since {worker.spec.url} serves {served}", may_clear=False)
    return None


def _waiting(what: str, awaited: Sequence[Worker]) -> Hold:
    named = "; ".join(_describe(worker) for worker in awaited[:_NAMED])
    may_clear = any(worker.lifecycle == "pending" or worker.staged for worker in awaited)
    return Hold(f"{what} wait for {len(awaited)} worker(s) to serve: {named}", may_clear)


def _describe(worker: Worker) -> str:
    state = "being updated" if worker.staged else "failing its requests" if worker.status == "ready" else worker.status
    return f"{worker.spec.url} is {state}" + (f" ({worker.last_error})" if worker.last_error else "")


def _may_serve(worker: Worker, model_id: str) -> bool:
    return not worker.model_ids or model_id in worker.model_ids
