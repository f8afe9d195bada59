"""Whether the workers that an apply removes, and the aliases that it moves, have replacements that serve."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

from corral.domain.snapshot import Model, Snapshot
from corral.domain.specs import ModelSettings
from corral.domain.workers import Worker

_NAMED = 3


@dataclass(frozen=True)
class Hold:
    """Why a change cannot be made yet."""

    reason: str
    #: Whether a job is still at work on some replacement.
    may_clear: bool


def held_removals(
    snapshot: Snapshot, leaving: Collection[str], new: Collection[str], source: str
) -> tuple[set[str], list[Hold]]:
    """Those of the leaving workers that must stay for now. `new` has the ids of the workers that the apply added."""
    listed = [w for w in snapshot.workers.values() if w.id not in leaving and (w.id in new or w.source == source)]
    unsettled = [worker for worker in listed if worker.status != "ready" or worker.staged]
    added = [worker for worker in listed if worker.id in new]
    held: set[str] = set()
    holds = []
    for model in snapshot.models.values():
        old = [worker for worker in model.workers if worker.id in leaving and worker.lifecycle == "active"]
        if not old:
            continue
        rest = Model(model.id, model.settings, tuple(worker for worker in model.workers if worker.id not in leaving))
        awaited = _awaited(model, rest, old, unsettled, new)
        hold = _waiting(f"the old workers of {model.id}", awaited) if awaited else _mismatch(snapshot, rest, old, added)
        if hold:
            held.update(worker.id for worker in old)
            holds.append(hold)
    return held, holds


def early_alias_moves(snapshot: Snapshot, changes: Mapping[str, ModelSettings]) -> dict[str, tuple[str, str]]:
    """The aliases that would go from a model that is served to one that is not, each with those two."""
    return {
        alias: (current.id, name)
        for name, settings in changes.items()
        if name not in snapshot.models or snapshot.models[name].unready_reason
        for alias in settings.aliases
        if (current := snapshot.find_model(alias)) and not current.unready_reason
    }


def held_alias(snapshot: Snapshot, alias: str, model_id: str, new: Collection[str]) -> Hold:
    starting = [w for w in snapshot.workers.values() if w.id in new and w.status != "ready" and _may_serve(w, model_id)]
    if starting:
        return _waiting(f"the requests for {alias}", starting)
    return Hold(f"the alias {alias} would move to {model_id}, which no worker serves", may_clear=False)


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
            return is_near or worker.id in new
        return is_near and worker.id in new and worker.spec.worker_type in roles

    return list(filter(is_awaited, unsettled))


def _mismatch(snapshot: Snapshot, rest: Model, old: Sequence[Worker], added: Sequence[Worker]) -> Hold | None:
    """New workers are up where the old ones were, and the model would still be left unserved."""
    if not rest.unready_reason:
        return None
    pools = {worker.spec.pool for worker in old}
    for worker in added:
        if rest.id in worker.model_ids:
            return Hold(f"the new workers of {rest.id} cannot serve it: {rest.unready_reason}", may_clear=False)
        # A file that names the other model means to change models.
        is_meant = worker.spec.models or any(name in snapshot.model_settings for name in worker.model_ids)
        if worker.spec.pool in pools and not is_meant:
            served = ", ".join(worker.model_ids)
            return Hold(f"{rest.id} would have no worker, since {worker.spec.url} serves {served}", may_clear=False)
    return None


def _waiting(what: str, awaited: Sequence[Worker]) -> Hold:
    named = "; ".join(_describe(worker) for worker in awaited[:_NAMED])
    may_clear = any(worker.lifecycle == "pending" or worker.staged for worker in awaited)
    return Hold(f"{what} wait for {len(awaited)} worker(s) to serve: {named}", may_clear)


def _describe(worker: Worker) -> str:
    state = "being updated" if worker.staged else worker.status
    return f"{worker.spec.url} is {state}" + (f" ({worker.last_error})" if worker.last_error else "")


def _may_serve(worker: Worker, model_id: str) -> bool:
    return not worker.model_ids or model_id in worker.model_ids
