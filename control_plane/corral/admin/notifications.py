"""/notifications"""

from litestar import Router, delete, get, put
from litestar.di import NamedDependency
from litestar.params import FromPath
from msgspec import Struct

from corral.admin.inputs import AnyRequest, actor, body_as, takes
from corral.admin.workflows import environment_of
from corral.domain import sources
from corral.domain.declarations import Notification, check_slug
from corral.fleet import declaring
from corral.fleet.service import Fleet
from corral.store import declarations
from corral.store.database import Transaction


class NotificationInfo(Struct):
    name: str
    events: list[str]
    format: str
    url: str | None
    url_env: str | None
    secret_env: str | None
    source: str
    owner: str | None
    #: The events that it has yet to get, and why the first of them has not been delivered.
    backlog: int
    last_error: str | None


class NotificationList(Struct):
    notifications: list[NotificationInfo]
    total: int


@get("/", operation_id="list_notifications")
async def list_notifications(fleet: NamedDependency[Fleet]) -> NotificationList:
    """The receivers of events, each with its backlog."""
    found = await fleet.database.read(notification_views)
    return NotificationList(found, len(found))


@put("/{name:str}", operation_id="declare_notification", operation_class=takes(Notification))
async def declare_notification(
    fleet: NamedDependency[Fleet], request: AnyRequest, name: FromPath[str]
) -> NotificationInfo:
    """Add a receiver, which gets the events from now on, or change one, which keeps its backlog."""
    wanted, by = await body_as(request, Notification), actor(request)

    def declare(tx: Transaction) -> NotificationInfo:
        declaring.put_notification(tx, check_slug(name), wanted, environment_of(fleet), by)
        return next(one for one in notification_views(tx) if one.name == name)

    return await fleet.run(declare)


@delete("/{name:str}", operation_id="remove_notification")
async def remove_notification(fleet: NamedDependency[Fleet], request: AnyRequest, name: FromPath[str]) -> None:
    """Remove a receiver, and drop its backlog."""
    await fleet.run(declaring.put_notification, name, None, environment_of(fleet), actor(request))


def notification_views(tx: Transaction) -> list[NotificationInfo]:
    return [
        NotificationInfo(
            name=name,
            events=list(receiver.declared.events),
            format=receiver.declared.format,
            url=receiver.declared.url,
            url_env=receiver.declared.url_env,
            secret_env=receiver.declared.secret_env,
            source=sources.kind_of(receiver.source),
            owner=sources.owner_of(receiver.source),
            backlog=declarations.backlog(tx, receiver),
            last_error=receiver.error,
        )
        for name, receiver in declarations.receivers(tx).items()
    ]


routes = Router(
    "/notifications", tags=["events"], route_handlers=[list_notifications, declare_notification, remove_notification]
)
