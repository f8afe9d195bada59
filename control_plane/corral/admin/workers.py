"""/workers"""

from collections import Counter
from collections.abc import Callable, Sequence

import msgspec
from litestar import Response, Router, delete, get, patch, post, put
from litestar.di import NamedDependency
from litestar.params import FromPath, FromQuery

from corral.admin.inputs import AnyRequest, actor, body_as, checked_id, takes
from corral.admin.worker_views import (
    Acceptance,
    WorkerDetail,
    WorkerList,
    WorkerStats,
    acceptance_view,
    job_status_view,
    open_requests,
    worker_view,
)
from corral.domain import harm, sources
from corral.domain.decoding import Input, convert
from corral.domain.errors import InvalidRequest
from corral.domain.specs import API_SOURCE, DrainOptions, WorkerPatch, WorkerRequest
from corral.domain.workers import Status
from corral.fleet import commands
from corral.fleet.service import Fleet
from corral.store import jobs, workers


@get("/", operation_id="list_workers")
async def list_workers(
    fleet: NamedDependency[Fleet],
    model: FromQuery[str | None] = None,
    status: FromQuery[Status | None] = None,
    pool: FromQuery[str | None] = None,
    owner: FromQuery[str | None] = None,
    label: FromQuery[list[str] | None] = None,
) -> WorkerList:
    """Every worker, from the moment it is accepted. `label` is NAME=VALUE, and may be repeated."""
    labels = _label_pairs(label or ())
    traffic = await fleet.traffic()
    snapshot = await fleet.feed.current()
    found = list(snapshot.workers.values())
    if model is not None:
        served = snapshot.find_model(model)
        found = list(served.workers) if served else []
    found = [worker for worker in found if status in (None, worker.status) and pool in (None, worker.spec.pool)]
    found = [w for w in found if labels <= w.spec.labels.items() and owner in (None, sources.owner_of(w.source))]
    roles = Counter(worker.spec.worker_type for worker in found)
    stats = WorkerStats(roles["regular"], roles["encode"], roles["prefill"], roles["decode"])
    return WorkerList([worker_view(worker, traffic(worker.id)) for worker in found], len(found), stats)


@get("/{worker_id:str}", operation_id="get_worker")
async def get_worker(fleet: NamedDependency[Fleet], worker_id: FromPath[str]) -> WorkerDetail:
    """One worker, with its latest job unless that succeeded."""
    worker_id = checked_id(worker_id, "worker")
    traffic = await fleet.traffic()
    snapshot = await fleet.with_circuits(traffic)
    worker = snapshot.workers.get(worker_id)
    if worker is None:
        raise workers.not_found(worker_id)
    latest, _ = await fleet.database.read(jobs.page, worker_id=worker_id, limit=1)
    return WorkerDetail(
        **msgspec.structs.asdict(worker_view(worker, traffic(worker_id))),
        job_status=job_status_view(latest[0]) if latest and latest[0].state != "succeeded" else None,
        drain_warning=harm.drain_warning(snapshot, worker),
        open_requests=await fleet.database.read(open_requests, worker),
    )


@post("/", status_code=202, operation_id="add_worker", operation_class=takes(WorkerRequest))
async def add_worker(fleet: NamedDependency[Fleet], request: AnyRequest) -> Response[Acceptance]:
    """Register a worker. Its engine need not be up yet."""
    wanted = await body_as(request, WorkerRequest)
    # Routers ignore a pending worker, so the reply need not wait for a snapshot.
    acceptance = acceptance_view(await fleet.database.write(commands.add, wanted, API_SOURCE, actor(request)))
    return Response(acceptance, status_code=202, headers={"Location": acceptance.location})


@put("/{worker_id:str}", status_code=202, operation_id="replace_worker", operation_class=takes(WorkerRequest))
async def replace_worker(fleet: NamedDependency[Fleet], request: AnyRequest, worker_id: FromPath[str]) -> Acceptance:
    """Replace the spec and probe again. Fields left out return to their defaults."""
    wanted = await body_as(request, WorkerRequest)
    return await _edit(commands.put, fleet, request, checked_id(worker_id, "worker"), wanted)


@patch("/{worker_id:str}", status_code=202, operation_id="update_worker", operation_class=takes(WorkerPatch))
async def update_worker(fleet: NamedDependency[Fleet], request: AnyRequest, worker_id: FromPath[str]) -> Acceptance:
    """Change some fields in place."""
    change = await body_as(request, WorkerPatch)
    return await _edit(commands.patch, fleet, request, checked_id(worker_id, "worker"), change)


@delete(
    "/{worker_id:str}",
    status_code=202,
    operation_id="remove_worker",
    operation_class=takes(DrainOptions, required=False),
)
async def remove_worker(
    fleet: NamedDependency[Fleet],
    request: AnyRequest,
    worker_id: FromPath[str],
    force: FromQuery[bool | None] = None,
    timeout_secs: FromQuery[float | None] = None,
) -> Acceptance:
    """Drain the worker, then forget it. The drain's options go in the query or the body."""
    query = {name: value for name, value in (("force", force), ("timeout_secs", timeout_secs)) if value is not None}
    options = convert(msgspec.to_builtins(await body_as(request, DrainOptions)) | query, DrainOptions)
    return await _take_out(commands.remove, fleet, request, checked_id(worker_id, "worker"), options)


@post(
    "/{worker_id:str}/drain",
    status_code=202,
    operation_id="drain_worker",
    operation_class=takes(DrainOptions, required=False),
)
async def drain_worker(fleet: NamedDependency[Fleet], request: AnyRequest, worker_id: FromPath[str]) -> Acceptance:
    """Send the worker no new requests. It is `drained` once no router has one there."""
    options = await body_as(request, DrainOptions)
    return await _take_out(commands.drain, fleet, request, checked_id(worker_id, "worker"), options)


@post("/{worker_id:str}/resume", status_code=202, operation_id="resume_worker")
async def resume_worker(fleet: NamedDependency[Fleet], request: AnyRequest, worker_id: FromPath[str]) -> Acceptance:
    """Call off a drain or a removal, probe the worker afresh and route to it."""
    await body_as(request, Input)  # it takes no fields, and refuses any
    return acceptance_view(await fleet.run(commands.resume, checked_id(worker_id, "worker"), actor(request)))


@post("/{worker_id:str}/refresh", status_code=202, operation_id="refresh_worker")
async def refresh_worker(fleet: NamedDependency[Fleet], request: AnyRequest, worker_id: FromPath[str]) -> Acceptance:
    """Probe and check a serving worker again, and reload its tokenizer. It goes on serving meanwhile."""
    await body_as(request, Input)  # it takes no fields, and refuses any
    return acceptance_view(await fleet.run(commands.refresh_now, checked_id(worker_id, "worker"), actor(request)))


async def _edit(
    command: Callable[..., commands.Accepted], fleet: Fleet, request: AnyRequest, worker_id: str, change: Input
) -> Acceptance:
    snapshot = await fleet.with_circuits()
    accepted = await fleet.run(command, worker_id, change, actor(request))
    old, new = snapshot.workers.get(worker_id, accepted.worker).desired, accepted.worker.desired
    if (old.spec, old.api_key_env) == (new.spec, new.api_key_env):
        return acceptance_view(accepted)
    warning = harm.warning(snapshot, harm.Change(specs={worker_id: new.spec}))
    return acceptance_view(accepted, warning, sources.edit_warning(new.spec.url, new.source))


async def _take_out(
    command: Callable[..., commands.Accepted], fleet: Fleet, request: AnyRequest, worker_id: str, options: DrainOptions
) -> Acceptance:
    snapshot, removes = await fleet.with_circuits(), command is commands.remove
    accepted = await fleet.run(command, worker_id, options, fleet.drain_timeout_secs, actor(request))
    worker = snapshot.workers.get(worker_id, accepted.worker)
    undone = sources.edit_warning(worker.spec.url, worker.source) if removes else None
    return acceptance_view(accepted, harm.drain_warning(snapshot, worker, removes=removes), undone)


def _label_pairs(given: Sequence[str]) -> set[tuple[str, str]]:
    if malformed := [label for label in given if "=" not in label]:
        raise InvalidRequest(f"{malformed[0][:100]!r} is not NAME=VALUE", code="invalid_value", param="label")
    return {(name, value) for name, _, value in (label.partition("=") for label in given)}


routes = Router(
    "/workers",
    tags=["workers"],
    route_handlers=[
        list_workers,
        get_worker,
        add_worker,
        replace_worker,
        update_worker,
        remove_worker,
        drain_worker,
        resume_worker,
        refresh_worker,
    ],
)
