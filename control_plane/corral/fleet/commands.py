"""What an operator can ask for. Each command is one transaction: the change, its job and its event."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Unpack

import msgspec
from msgspec import UNSET, UnsetType
from msgspec.structs import asdict, replace

from corral.domain import route_checks, sources
from corral.domain.address import parse_address
from corral.domain.engine_reports import EngineInfo
from corral.domain.errors import Conflict, InvalidRequest
from corral.domain.events import EventKind
from corral.domain.jobs import Definition, Job
from corral.domain.snapshot import Model, Snapshot
from corral.domain.specs import API_SOURCE, DrainOptions, ModelSettings, WorkerPatch, WorkerRequest, WorkerSpec
from corral.domain.words import describe_cut
from corral.domain.worker_summary import WorkerSummary
from corral.domain.workers import DrainCause, DrainOwner, Selector, Worker, serve_models
from corral.fleet import gates
from corral.jobs import transitions
from corral.jobs.workflow import Workflow
from corral.store import declarations, events, job_items, jobs, models, routers, routes, snapshots, workers
from corral.store.database import Transaction
from corral.workflows.building import build
from corral.workflows.definitions import (
    ADD,
    DRAIN,
    REFRESH,
    REGISTER,
    REMOVE,
    RESUME,
    UPDATE,
    WORKFLOWS,
    changes_lifecycle,
)

#: With the key, these decide how a worker is reached. On a serving worker they change only once a probe has passed.
_STAGED_FIELDS = (
    "url",
    "connection_mode",
    "runtime_type",
    "worker_type",
    "bootstrap_port",
    "kv_connector",
    "kv_engine_id",
)
#: The job item that describes a worker to the steps that follow its removal.
LAST_SEEN = "worker"
_ENGINE_FACTS = ("version", "device", "kernels", "handoff", "pixels")


@dataclass(frozen=True)
class Accepted:
    worker: Worker
    job: Job


def add(tx: Transaction, request: WorkerRequest, source: str, actor: str) -> Accepted:
    spec = request.spec()
    existing = workers.find_by_url(tx, spec.url)
    if existing and not _open_job(tx, existing, REMOVE):
        # Workers of the first release read their id from `(id ...` in this message, so it must stay.
        message = f"{spec.url} is already registered as {existing.spec.url} (id {existing.id}, {existing.status})"
        raise Conflict(message, code="worker_already_exists", param="url", extra={"worker_id": existing.id})
    _refuse_route_names(tx, spec)
    return upsert(tx, spec, request.api_key, None, source, actor)


def add_all(tx: Transaction, requests: Sequence[WorkerRequest], actor: str) -> Job:
    """All or none. The job of a lone worker is its own registration."""
    registrations = [add(tx, request, API_SOURCE, actor).job for request in requests]
    if len(registrations) == 1:
        return registrations[0]
    job = transitions.enqueue(tx, ADD, None, {"workers": len(requests), "actor": actor})
    for registration in registrations:
        jobs.adopt(tx, job.id, registration.id)
    return job


def upsert(
    tx: Transaction,
    spec: WorkerSpec,
    api_key: str | None,
    api_key_env: str | None,
    source: str,
    actor: str,
    *,
    adopts: bool = False,
    probes: bool = False,
) -> Accepted:
    """Add the worker, or change the one that has its address. That keeps its source unless this `adopts` it."""
    existing = workers.find_by_url(tx, spec.url)
    if existing is None:
        worker = workers.insert(tx, spec, api_key, source, api_key_env)
        return _start(tx, REGISTER, worker, "worker.added", "was added", actor)
    fields = workers.Fields(spec=spec, api_key_env=api_key_env)
    # A key that cannot be decrypted also reads as None, and must not be overwritten with None.
    if api_key != existing.desired.api_key:
        fields["api_key"] = api_key
    if _open_job(tx, existing, REMOVE) or existing.drain_cause == "pruned":
        fields["source"] = source
        workers.update(tx, existing.id, **fields)
        return resume(tx, existing.id, actor)
    if adopts:
        fields["source"] = source
    return _update(tx, existing, actor, probe=probes or _calls_for_probe(existing, fields), **fields)


def edit(
    tx: Transaction, worker_id: str, seen: WorkerSpec, spec: WorkerSpec, api_key: str | UnsetType | None, actor: str
) -> Accepted:
    """Change the fields in which `spec` differs from the one that its editor saw, and leave others' changes be."""
    worker = workers.require(tx, worker_id)
    changes = {name: value for name, value in asdict(spec).items() if value != getattr(seen, name)}
    if "health" in changes:
        edited = {name: value for name, value in asdict(spec.health).items() if value != getattr(seen.health, name)}
        changes["health"] = replace(worker.desired.spec.health, **edited)
    if "labels" in changes:
        kept = {
            name: text for name, text in worker.spec.labels.items() if name in spec.labels or name not in seen.labels
        }
        changes["labels"] = kept | {name: text for name, text in spec.labels.items() if text != seen.labels.get(name)}
    fields = workers.Fields(spec=replace(worker.desired.spec, **changes).normalized())
    _refuse_route_names(tx, fields["spec"], worker)
    if api_key is not UNSET:
        fields.update({"api_key": api_key, "api_key_env": None})
    return _update(tx, worker, actor, probe=_calls_for_probe(worker, fields), **fields)


def put(tx: Transaction, worker_id: str, request: WorkerRequest, actor: str) -> Accepted:
    worker, spec = workers.require(tx, worker_id), request.spec()
    if parse_address(spec.url).identity != parse_address(worker.spec.url).identity:
        message = f"A worker's URL cannot change (it is {worker.spec.url}); add the new one and remove this one"
        raise InvalidRequest(message, param="url")
    _refuse_route_names(tx, spec, worker)
    return _update(tx, worker, actor, probe=True, spec=spec, api_key=request.api_key, api_key_env=None)


def patch(tx: Transaction, worker_id: str, change: WorkerPatch, actor: str) -> Accepted:
    worker = workers.require(tx, worker_id)
    spec = change.applied_to(worker.desired.spec)
    if change.api_key is UNSET:
        return _update(tx, worker, actor, probe=False, spec=spec)
    return _update(tx, worker, actor, probe=True, spec=spec, api_key=change.api_key, api_key_env=None)


def drain(
    tx: Transaction,
    worker_id: str,
    options: DrainOptions,
    default_secs: float,
    actor: str,
    selector: Selector | None = None,
    workflow: str | None = None,
) -> Accepted:
    """`selector` is that of the bulk job which asks for it, and `workflow` the declared one that does."""
    worker = workers.require(tx, worker_id)
    # Draining a worker that is being removed hurries the removal along; it does not call it off.
    builtin = REMOVE if _open_job(tx, worker, REMOVE) else DRAIN
    return _take_out(tx, builtin, worker, options, default_secs, DrainOwner(actor, selector, workflow=workflow))


def force(tx: Transaction, worker_id: str, drain_revision: int, actor: str, *, removes: bool) -> Accepted:
    """Cut the requests of the drain that the operator saw, and go on with its removal if it was one."""
    worker = workers.require(tx, worker_id)
    if worker.lifecycle != "draining":
        raise Conflict(f"Nothing was cut: {worker.spec.url} is {worker.status} now", code="invalid_transition")
    if (worker.drain_revision, removal_of(tx, worker) is not None) != (drain_revision, removes):
        raise Conflict("Nothing was cut: someone has changed this drain. Look again", code="invalid_transition")
    return _take_out(tx, REMOVE if removes else DRAIN, worker, DrainOptions(force=True), 0, DrainOwner(actor))


def cut_due_at(tx: Transaction, worker: Worker) -> float | None:
    """When a forced drain that is still waiting will cut its requests."""
    for job in jobs.open_for_worker(tx, worker.id):
        if job.workflow in (DRAIN.name, REMOVE.name) and job.params.get("force") and not worker.cut:
            return float((job.steps["await_requests"].started_at or tx.now) + (job.params.get("timeout_secs") or 0))
    return None


def removal_of(tx: Transaction, worker: Worker) -> Job | None:
    """The job that is removing it, or that failed to and has not been called off since."""
    latest, _ = jobs.page(tx, worker_id=worker.id, workflow=REMOVE.name, limit=1)
    current = (job for job in latest if job.subject and job.subject.generation == worker.generation)
    return next((job for job in current if job.state != "cancelled"), None)


def remove(
    tx: Transaction,
    worker_id: str,
    options: DrainOptions,
    default_secs: float,
    actor: str,
    cause: DrainCause | None = None,
) -> Accepted:
    return _take_out(tx, REMOVE, workers.require(tx, worker_id), options, default_secs, DrainOwner(actor, cause=cause))


def resume(tx: Transaction, worker_id: str, actor: str) -> Accepted:
    worker = workers.require(tx, worker_id)
    # A drain that was never proven has not recorded what it cut.
    cut = routers.requests_cut(tx, worker) if worker.lifecycle == "draining" else 0
    what = "is being put back in service" + (f". {describe_cut(cut)}" if cut else "")
    if worker.lifecycle not in ("pending", "active"):
        workers.transition(tx, worker.id, "resume")
    worker = _supersede(tx, worker, RESUME, actor, drain_reason=None, drain_owner=None, drain_revision=None, cut=False)
    return _start(tx, RESUME, worker, "worker.resumed", what, actor, admits=True)


def needs_refresh(worker: Worker, info: EngineInfo) -> bool:
    """Whether what is routed differs from what the spec and the engine's description call for."""
    assert worker.facts
    routed = tuple(replace(model, tokenizer_hash=None) for model in worker.models)
    is_same_engine = all(getattr(worker.facts, name) == getattr(info, name) for name in _ENGINE_FACTS)
    return not (routed and is_same_engine and routed == serve_models(worker.spec, info.models, worker.facts.bindings))


def refresh(tx: Transaction, probed: Worker, info: EngineInfo, retry_secs: float) -> None:
    """Follow a change in the engine. The worker goes on serving meanwhile if it still has one of its models."""
    worker = workers.get(tx, probed.id)
    if not (worker and worker.facts) or (worker.generation, worker.facts) != (probed.generation, probed.facts):
        return
    if worker.lifecycle != "active" or any(map(changes_lifecycle, jobs.open_for_worker(tx, worker.id))):
        return
    last, _ = jobs.page(tx, worker_id=worker.id, workflow=REFRESH.name, limit=1)
    if last and last[0].state != "succeeded" and tx.now - last[0].created_at < retry_secs:
        return
    served = {model.engine_name for model in serve_models(worker.spec, info.models, worker.facts.bindings)}
    if served.isdisjoint(model.engine_name for model in worker.models):
        workers.transition(tx, worker.id, "models_changed", failing_check=None)
    worker = _supersede(tx, worker, REFRESH, events.SYSTEM)
    _start(tx, REFRESH, worker, "worker.changed", "reports other models or another version", events.SYSTEM)


def refresh_now(tx: Transaction, worker_id: str, actor: str) -> Accepted:
    """Probe and check a serving worker again. It goes on serving meanwhile."""
    worker = workers.require(tx, worker_id)
    if busy := next(filter(changes_lifecycle, jobs.open_for_worker(tx, worker.id)), None):
        if busy.workflow == REFRESH.name:
            return Accepted(worker, busy)
        raise Conflict(f"{worker.spec.url} is in the job {busy.id}, of {busy.workflow}", code="invalid_transition")
    if worker.lifecycle != "active":
        raise Conflict(f"{worker.spec.url} is {worker.status}. Resume it, which probes it", code="invalid_transition")
    return _start(tx, REFRESH, _supersede(tx, worker, REFRESH, actor), "worker.changed", "is probed again", actor)


def failed_update(tx: Transaction, worker: Worker) -> Job | None:
    """The update whose probe failed on a serving worker, unless a later command has outdated it."""
    if worker.lifecycle != "active" or not worker.job_error:
        return None
    failed, _ = jobs.page(tx, worker_id=worker.id, workflow=UPDATE.name, state="failed", limit=1)
    return next((job for job in failed if job.subject and job.subject.generation == worker.generation), None)


def retry_failed_update(tx: Transaction, worker_id: str) -> None:
    worker = workers.get(tx, worker_id)
    if worker and (job := failed_update(tx, worker)):
        transitions.retry(tx, UPDATE, job, events.SYSTEM)


def configure_model(tx: Transaction, known: Snapshot, name: str, settings: ModelSettings, actor: str) -> Model:
    snapshot = snapshots.load(tx, known)
    model = snapshot.require_model(name)
    for alias in settings.aliases:
        other = snapshot.find_model(alias)
        if other and (other.id != model.id or alias == model.id):
            raise Conflict(f"{alias!r} already names the model {other.id}", code="alias_taken", param="aliases")
    added = [alias for alias in settings.aliases if alias not in model.settings.aliases]
    route_checks.refuse_taken_aliases(added, snapshot.routes, "aliases")
    models.put(tx, model.id, settings, sources.after_edit(models.sources(tx).get(model.id, API_SOURCE)))
    events.record(tx, "model.configured", f"{model.id} now has {settings.in_words()}", actor=actor)
    return Model(model.id, settings, model.workers)


def enqueue(tx: Transaction, workflow: str, definition: Definition, worker: Worker, params: dict[str, Any]) -> Job:
    job = jobs.insert(tx, workflow, definition, worker.as_subject, params)
    if definition.outlives_subject:
        job_items.put(tx, job.id, LAST_SEEN, [WorkerSummary.of(worker)])
    return job


def _refuse_route_names(tx: Transaction, spec: WorkerSpec, worker: Worker | None = None) -> None:
    known = {alias for model in worker.desired.spec.models for alias in model.aliases} if worker else set()
    if added := [alias for model in spec.models for alias in model.aliases if alias not in known]:
        route_checks.refuse_taken_aliases(added, routes.sources(tx), "models")


def _calls_for_probe(worker: Worker, fields: workers.Fields) -> bool:
    old, new = worker.desired.spec, fields["spec"]
    return "api_key" in fields or old.models != new.models or bool(_changes_to_stage(old, new))


def _changes_to_stage(old: WorkerSpec, new: WorkerSpec, *also: str) -> dict[str, Any]:
    return {name: getattr(new, name) for name in (*_STAGED_FIELDS, *also) if getattr(new, name) != getattr(old, name)}


def _update(tx: Transaction, worker: Worker, actor: str, *, probe: bool, **fields: Unpack[workers.Fields]) -> Accepted:
    before = worker.desired
    # A worker that is out of service may well be stopped. It is probed when it is resumed.
    is_gated = not worker.is_out_of_service and gates.meets_new_condition(tx, worker, fields["spec"])
    probe = (probe or is_gated) and not worker.is_out_of_service
    if worker.lifecycle == "active" and (probe or worker.staged):
        changes = _changes_to_stage(worker.spec, fields["spec"], *(gates.CONDITION_FIELDS if is_gated else ()))
        api_key, api_key_env = fields.pop("api_key", UNSET), fields.pop("api_key_env", before.api_key_env)
        fields["spec"] = replace(fields["spec"], **{name: getattr(worker.spec, name) for name in changes})
        worker = workers.stage(tx, worker.id, changes, api_key, api_key_env)
    if probe:
        if worker.lifecycle == "failed":
            workers.transition(tx, worker.id, "retry")
        worker = _supersede(tx, worker, UPDATE, actor, **fields)
    else:
        worker = workers.update(tx, worker.id, **fields)
    after = worker.desired
    changed = [name for name, value in asdict(after.spec).items() if value != getattr(before.spec, name)]
    if after.api_key != before.api_key:
        changed.append("api_key")
    if after.source != before.source:
        changed.append("owner")
    what = f"was updated ({', '.join(changed) or 'no change'})"
    admits = is_gated or (probe and worker.lifecycle != "active")
    return _start(tx, UPDATE, worker, "worker.updated", what, actor, admits=admits, probe=probe)


def _take_out(
    tx: Transaction, workflow: Workflow, worker: Worker, options: DrainOptions, default_secs: float, owner: DrainOwner
) -> Accepted:
    if options.timeout_secs is None:
        options = replace(options, timeout_secs=0 if options.force else default_secs)
    params = msgspec.to_builtins(options)
    if (repeated := _open_job(tx, worker, workflow)) and repeated.params == params:
        return Accepted(worker, repeated)
    fields = workers.Fields(drain_reason=options.reason or worker.drain_reason, failing_check=None)
    if options.reason or not worker.is_out_of_service:
        earlier = (worker.drain_owner or owner) if worker.is_out_of_service else replace(owner, since=tx.now)
        fields["drain_owner"] = replace(owner, since=earlier.since, requests_cut=earlier.requests_cut)
    if worker.quarantine:
        message = f"{worker.spec.url} is no longer quarantined, since it is being drained. A resume will check it"
        events.record(tx, "worker.released", message, actor=owner.actor, worker_id=worker.id)
    if not worker.is_out_of_service:
        workers.transition(tx, worker.id, "drain", drain_revision=tx.bump_revision())
    if worker.staged:
        # An engine is often drained to be given its new key, which a resume will probe. The rest is dropped.
        fields.update({"staged": None, "api_key_env": worker.staged.api_key_env})
        if worker.staged.api_key != worker.api_key:
            fields["api_key"] = worker.staged.api_key
    worker = _supersede(tx, worker, workflow, owner.actor, **fields)
    kind: EventKind = "worker.removing" if workflow is REMOVE else "worker.draining"
    what = "is being removed" if workflow is REMOVE else "is draining"
    detail = (" by force" if options.force else "") + (f": {options.reason}" if options.reason else "")
    return _start(tx, workflow, worker, kind, what + detail, owner.actor, **params)


def _supersede(tx: Transaction, worker: Worker, by: Workflow, actor: str, **fields: Unpack[workers.Fields]) -> Worker:
    """Change the worker in a way that outdates its jobs and any probe in flight."""
    fields.update({"generation": worker.generation + 1, "job_error": None})
    if not worker.staged:
        fields["staged"] = None  # that of a failed job, which can no longer be retried
    worker = workers.update(tx, worker.id, **fields)
    for job in filter(changes_lifecycle, jobs.open_for_worker(tx, worker.id)):
        transitions.cancel(tx, WORKFLOWS[job.workflow], job, f"superseded by a later {by.name}", actor, "superseded")
    return worker


def _start(
    tx: Transaction,
    workflow: Workflow,
    worker: Worker,
    kind: EventKind,
    what: str,
    actor: str,
    *,
    admits: bool = False,
    **params: Any,
) -> Accepted:
    """A job that `admits` a worker to service also runs the steps that were added to `register`."""
    names = [REGISTER.name, workflow.name] if admits else [workflow.name]
    added = filter(None, (declarations.find_workflow(tx, name) for name in names))
    job = enqueue(tx, workflow.name, build(workflow.name, *added), worker, params)
    events.record(tx, kind, f"{worker.spec.url} {what}", actor=actor, worker_id=worker.id, job_id=job.id)
    return Accepted(worker, job)


def _open_job(tx: Transaction, worker: Worker, workflow: Workflow) -> Job | None:
    return next((job for job in jobs.open_for_worker(tx, worker.id) if job.workflow == workflow.name), None)
