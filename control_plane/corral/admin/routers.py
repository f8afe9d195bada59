"""/routers"""

from datetime import datetime

from litestar import Router, delete, get
from litestar.di import NamedDependency
from litestar.params import FromPath
from msgspec import Struct

from corral.admin.inputs import AnyRequest, actor, checked_id
from corral.admin.views import moment
from corral.domain.routers import RouterLease
from corral.fleet import processes
from corral.fleet.service import Fleet
from corral.store import routers


class RouterInfo(Struct):
    id: str
    address: str
    revision: int
    lease_until: datetime
    live: bool
    in_flight: int


class RouterList(Struct):
    routers: list[RouterInfo]
    total: int
    revision: int


@get("/", operation_id="list_routers")
async def list_routers(fleet: NamedDependency[Fleet]) -> RouterList:
    """Each router as it last reported, and the registry's own revision."""
    found = [_router_view(lease) for lease in await fleet.read(routers.leases)]
    return RouterList(found, len(found), fleet.feed.snapshot.revision)


@delete("/{router_id:str}", status_code=200, operation_id="dismiss_router")
async def dismiss_router(fleet: NamedDependency[Fleet], request: AnyRequest, router_id: FromPath[str]) -> RouterInfo:
    """Declare a silent router dead, so that drains no longer wait for it."""
    return _router_view(await fleet.run(processes.dismiss, checked_id(router_id, "router"), actor(request)))


def _router_view(lease: RouterLease) -> RouterInfo:
    return RouterInfo(lease.id, lease.address, lease.revision, moment(lease.until), not lease.silent, lease.in_flight)


routes = Router("/routers", tags=["routers"], route_handlers=[list_routers, dismiss_router])
