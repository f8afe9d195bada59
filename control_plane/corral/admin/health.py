"""Health, readiness and the version. They answer from memory, so they do not depend on the database."""

from litestar import MediaType, Response, Router, get, head
from litestar.di import NamedDependency
from litestar.openapi import ResponseSpec
from litestar.params import FromQuery
from msgspec import Struct

from corral.domain.snapshot import Snapshot
from corral.fleet.service import Fleet
from corral.telemetry.build import BuildInfo, build_info

#: Those that need no key.
PATHS = ("/health", "/liveness", "/readiness")
_MODELS_EXPLAINED = 5


class Readiness(Struct, omit_defaults=True):
    status: str
    healthy_workers: int
    total_workers: int
    reason: str | None = None


@get(["/health", "/liveness"], media_type=MediaType.TEXT)
async def health() -> str:
    """The process is up."""
    return "OK"


@get("/readiness", operation_id="readiness", responses={503: ResponseSpec(Readiness, description="Not ready")})
async def readiness(fleet: NamedDependency[Fleet], model: FromQuery[str | None] = None) -> Response[Readiness]:
    """Whether some model, or the model or route that is named, can be served."""
    snapshot = fleet.feed.snapshot
    reason = "the process is stopping" if fleet.is_stopping else _unready_reason(snapshot, model)
    healthy = sum(worker.status == "ready" for worker in snapshot.workers.values())
    body = Readiness("not ready" if reason else "ready", healthy, len(snapshot.workers), reason)
    return Response(body, status_code=503 if reason else 200)


def _unready_reason(snapshot: Snapshot, name: str | None) -> str | None:
    if name is not None:
        return snapshot.unready_reason(name)
    if not (snapshot.workers or snapshot.deployments):
        return "no workers are registered"
    models = list(snapshot.models.values())
    if any(model.is_available for model in models):
        return None
    explained = "; ".join(f"{model.id}: {model.unready_reason}" for model in models[:_MODELS_EXPLAINED])
    return explained or "no worker has finished registering"


@head(["/health", "/liveness"], include_in_schema=False)
async def health_without_body() -> None:
    """For load balancers that probe with HEAD."""


@get("/version", operation_id="get_version")
async def version() -> BuildInfo:
    """The versions that this process runs."""
    return build_info()


routes = Router("/", tags=["health"], route_handlers=[health, health_without_body, readiness, version])
