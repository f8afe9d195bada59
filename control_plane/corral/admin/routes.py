"""/routes"""

from collections import defaultdict
from collections.abc import Mapping

from litestar import Router, delete, get, put
from litestar.di import NamedDependency
from litestar.params import FromPath
from msgspec import UNSET, Struct, UnsetType
from msgspec.structs import asdict

from corral.admin.inputs import AnyRequest, actor, body_as, takes
from corral.domain import sources
from corral.domain.decoding import InvalidValue, convert
from corral.domain.errors import InvalidRequest
from corral.domain.routes import MAX_ROUTE_DEPTH, Route
from corral.domain.snapshot import Snapshot
from corral.domain.specs import Name
from corral.domain.usage import SLOT_SECS, Usage
from corral.fleet import route_commands
from corral.fleet.service import Fleet
from corral.store import routes as stored_routes
from corral.store import snapshots, usage
from corral.store.database import Transaction

SHARE_SECS = 300


class RoutedModel(Struct):
    id: str
    ready: bool
    reason: str | None
    #: From 0 to 1, by the weights.
    declared_share: float
    #: Of the last 5 minutes. The share is None if the route has had no request.
    requests: int
    share: float | None


class RouteInfo(Struct):
    name: str
    split: dict[str, int | float]
    fallback: list[str]
    ready: bool
    reason: str | None
    #: The model that has taken its name, and gets its requests.
    hidden_by: str | None
    source: str
    owner: str | None
    #: Of the last 5 minutes.
    requests: int
    #: Those that it names, also through aliases and routes, and those that it has lately sent requests to.
    models: list[RoutedModel]


class ConfiguredRoute(RouteInfo):
    warning: str | UnsetType = UNSET


class RemovedRoute(Struct):
    name: str
    warning: str | UnsetType = UNSET


class RouteList(Struct):
    routes: list[RouteInfo]
    total: int


@get("/", operation_id="list_routes")
async def list_routes(fleet: NamedDependency[Fleet]) -> RouteList:
    """Each route, with each model's share of its requests in the last 5 minutes."""
    found = await fleet.read(route_views, await fleet.with_circuits())
    return RouteList(found, len(found))


@get("/{name:path}", operation_id="get_route")
async def get_route(fleet: NamedDependency[Fleet], name: FromPath[str]) -> RouteInfo:
    """One route."""
    known = await fleet.with_circuits()
    return (await fleet.read(route_views, known, _name(known, name)))[0]


@put("/{name:path}", operation_id="configure_route", operation_class=takes(Route))
async def configure_route(fleet: NamedDependency[Fleet], request: AnyRequest, name: FromPath[str]) -> ConfiguredRoute:
    """Add a route, or replace one. It takes effect at once."""
    route, known, by = await body_as(request, Route), await fleet.with_circuits(), actor(request)
    name = _name(known, name)

    def configure(tx: Transaction) -> ConfiguredRoute:
        warnings = route_commands.put(tx, known, name, route, by)
        return ConfiguredRoute(**asdict(route_views(tx, known, name)[0]), warning=_joined(warnings))

    return await fleet.run(configure)


@delete("/{name:path}", status_code=200, operation_id="remove_route")
async def remove_route(fleet: NamedDependency[Fleet], request: AnyRequest, name: FromPath[str]) -> RemovedRoute:
    """Remove a route. Its requests in flight go on."""
    known = await fleet.with_circuits()
    name = _name(known, name)
    return RemovedRoute(name, _joined(await fleet.run(route_commands.remove, known, name, actor(request))))


def route_views(tx: Transaction, known: Snapshot, only: str | None = None) -> list[RouteInfo]:
    snapshot, set_by, recent = snapshots.load(tx, known), stored_routes.sources(tx), Usage()
    for slot in usage.since(tx, int(tx.now - SHARE_SECS) // SLOT_SECS).values():
        recent.add(slot)
    wanted = snapshot.routes if only is None else {only: snapshot.require_route(only)}
    return [_view(snapshot, name, route, set_by[name], recent.routed.get(name, {})) for name, route in wanted.items()]


def _view(snapshot: Snapshot, name: str, route: Route, source: str, counts: Mapping[str, int]) -> RouteInfo:
    shares, total, reason = _declared_shares(snapshot, route), sum(counts.values()), snapshot.unready_reason(name)
    named = [model for target in route.fields() for model in snapshot.models_behind(target)]
    models = []
    for model in dict.fromkeys([*named, *counts]):
        unready, count = snapshot.unready_reason(model), counts.get(model, 0)
        share = round(count / total, 6) if total else None
        models.append(RoutedModel(model, unready is None, unready, round(shares.get(model, 0.0), 6), count, share))
    return RouteInfo(
        name=name,
        split=route.split,
        fallback=list(route.fallback),
        ready=reason is None,
        reason=reason,
        hidden_by=None if snapshot.find_route(name) else snapshot.aliases.get(name, name),
        source=sources.kind_of(source),
        owner=sources.owner_of(source),
        requests=total,
        models=models,
    )


def _declared_shares(snapshot: Snapshot, route: Route) -> dict[str, float]:
    """By model, with those of nested routes multiplied out."""
    shares: dict[str, float] = defaultdict(float)
    level = {side: route.share_of(side) for side in route.sides}
    for _ in range(MAX_ROUTE_DEPTH):
        below: dict[str, float] = defaultdict(float)
        for name, share in level.items():
            if inner := snapshot.find_route(name):
                for side in inner.sides:
                    below[side] += share * inner.share_of(side)
            else:
                shares[snapshot.aliases.get(name, name)] += share
        level = below
    return shares


def _name(snapshot: Snapshot, path: str) -> str:
    # Litestar gives a path parameter one leading slash, and a fleet file may name a route with one too.
    name = path if path in snapshot.routes else path.removeprefix("/")
    try:
        convert(name, Name)
    except InvalidRequest:
        raise InvalidValue("name", "a name must have 1 to 512 characters, on one line") from None
    return name


def _joined(warnings: list[str]) -> str | UnsetType:
    return ". ".join(warnings).replace("?. ", "? ") or UNSET


routes = Router("/routes", tags=["models"], route_handlers=[list_routes, get_route, configure_route, remove_route])
