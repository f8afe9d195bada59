"""/get_loads and /flush_cache, in SMG's forms."""

import time
from collections import Counter
from datetime import datetime
from importlib.metadata import version
from statistics import fmean
from typing import Annotated, Literal

from litestar import Response, Router, get, post
from litestar.di import NamedDependency
from litestar.params import QueryParameter
from msgspec import Struct
from msgspec.structs import asdict

from corral.admin.inputs import AnyRequest, actor
from corral.admin.views import moment
from corral.domain.engine_errors import EngineError
from corral.domain.engine_reports import RankLoad
from corral.domain.specs import Role
from corral.domain.workers import Worker
from corral.engines.http import HttpPool
from corral.fleet.engine_calls import ask_each
from corral.fleet.service import Fleet
from corral.store import events, workers

_LOADS_SECS = 5
_FLUSH_SECS = 30

ModelFilter = Annotated[str | None, QueryParameter()]


class Failure(Struct):
    worker: str
    error: str


class WorkerLoad(RankLoad, kw_only=True):
    worker: str
    worker_type: Role


class Aggregate(Struct):
    total_running_reqs: int
    total_waiting_reqs: int
    total_reqs: int
    avg_token_usage: float
    avg_throughput: float
    avg_utilization: float


class Loads(Struct):
    timestamp: datetime
    version: str
    dp_rank_count: int
    loads: list[WorkerLoad]
    aggregate: Aggregate | None
    failed: list[Failure]


class Flushed(Struct):
    status: Literal["success", "partial_success"]
    message: str
    workers_flushed: int
    total_workers: int
    total_http_workers: int
    total_grpc_workers: int
    successful: list[str]
    failed: list[Failure]


@get("/get_loads", operation_id="get_loads")
async def get_loads(fleet: NamedDependency[Fleet], http: NamedDependency[HttpPool], model: ModelFilter = None) -> Loads:
    """Each rank's load, as its engine reports it now."""
    answers = await ask_each(await _workers(fleet, model), http, lambda engine: engine.read_loads(), _LOADS_SECS)
    loads, failed = [], []
    for worker, ranks in answers:
        if isinstance(ranks, EngineError) or not ranks:
            failed.append(Failure(worker.spec.url, str(ranks or "it does not report its load")))
        else:
            loads += [
                WorkerLoad(**asdict(r), worker=worker.spec.url, worker_type=worker.spec.worker_type) for r in ranks
            ]
    return Loads(
        moment(time.time()), version("corral"), len(loads), loads, _aggregate(loads) if loads else None, failed
    )


@post("/flush_cache", status_code=200, operation_id="flush_cache")
async def flush_cache(
    fleet: NamedDependency[Fleet], http: NamedDependency[HttpPool], request: AnyRequest, model: ModelFilter = None
) -> Response[Flushed]:
    """Empty the engines' prefix caches. 206 if some did not."""
    answers = await ask_each(await _workers(fleet, model), http, lambda engine: engine.flush_cache(), _FLUSH_SECS)
    done = [worker.spec.url for worker, error in answers if error is None]
    failed = [Failure(worker.spec.url, error.message) for worker, error in answers if error]
    modes = Counter(worker.endpoint.address.mode for worker, _ in answers)
    message = f"The caches of {len(done)} of {len(answers)} workers were flushed"
    await fleet.run(workers.record_flush, [worker.id for worker, error in answers if error is None])
    await fleet.run(events.record, "cache.flushed", message, actor=actor(request))
    counts = (len(done), len(answers), modes["http"], modes["grpc"])
    flushed = Flushed("partial_success" if failed else "success", message, *counts, done, failed)
    return Response(flushed, status_code=206 if failed else 200)


async def _workers(fleet: Fleet, model: str | None) -> list[Worker]:
    snapshot = await fleet.feed.current()
    return list(snapshot.workers.values() if model is None else snapshot.require_model(model).workers)


def _aggregate(loads: list[WorkerLoad]) -> Aggregate:
    return Aggregate(
        total_running_reqs=sum(load.num_running_reqs for load in loads),
        total_waiting_reqs=sum(load.num_waiting_reqs for load in loads),
        total_reqs=sum(load.num_total_reqs for load in loads),
        avg_token_usage=fmean(load.token_usage for load in loads),
        avg_throughput=fmean(load.gen_throughput for load in loads),
        avg_utilization=fmean(load.utilization for load in loads),
    )


routes = Router("/", tags=["engines"], route_handlers=[get_loads, flush_cache])
