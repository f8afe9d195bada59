"""/keys"""

import time
from contextlib import suppress
from datetime import datetime
from typing import Any

from litestar import Response, Router, delete, get, patch, post
from litestar.connection import ASGIConnection
from litestar.di import NamedDependency
from litestar.params import FromPath
from msgspec import Struct
from msgspec.structs import asdict

from corral.admin.inputs import AnyRequest, actor, body_as, checked_id, takes
from corral.admin.views import moment
from corral.domain.access import Access
from corral.domain.keys import Key, KeyPatch, KeyRequest, KeyRole, KeyState, Limits, PriorityClass
from corral.fleet import key_commands
from corral.fleet.service import Fleet
from corral.store import keys, quotas
from corral.store.calls import StoreUnavailable


class KeyInfo(Struct):
    id: str
    name: str
    role: KeyRole
    models: tuple[str, ...]
    state: KeyState
    hint: str
    created_at: datetime
    created_by: str
    expires_at: datetime | None
    revoked_at: datetime | None
    priority: PriorityClass
    weight: float
    limits: Limits
    #: What is left of each limit that is set, as of about a second ago.
    remaining: dict[str, int]


class CreatedKey(KeyInfo):
    key: str
    warning: str | None


class KeyList(Struct):
    keys: list[KeyInfo]
    total: int


@get("/", operation_id="list_keys")
async def list_keys(fleet: NamedDependency[Fleet]) -> KeyList:
    """Every stored key, without its secret."""
    stored = await fleet.read(keys.every)
    remaining = await fleet.database.read(quotas.remaining, stored)
    found = [_key_view(key, remaining.get(key.id, {})) for key in stored]
    return KeyList(found, len(found))


@post("/", status_code=201, operation_id="create_key", operation_class=takes(KeyRequest))
async def create_key(
    fleet: NamedDependency[Fleet], access: NamedDependency[Access], request: AnyRequest
) -> Response[CreatedKey]:
    """Make a key. Its secret is in this answer, and nowhere else."""
    made = await fleet.run(key_commands.create, await body_as(request, KeyRequest), actor(request))
    warning = key_commands.creation_warning(made.key, access)
    created = CreatedKey(**asdict(await _current_view(fleet, made.key)), key=made.secret, warning=warning)
    return Response(created, status_code=201, headers={"Cache-Control": "no-store"})


@get("/{key_id:str}", operation_id="get_key")
async def get_key(fleet: NamedDependency[Fleet], key_id: FromPath[str]) -> KeyInfo:
    """One key, without its secret."""
    return await _current_view(fleet, await fleet.read(key_commands.require, checked_id(key_id, "key")))


@patch("/{key_id:str}", operation_id="update_key", operation_class=takes(KeyPatch))
async def update_key(fleet: NamedDependency[Fleet], request: AnyRequest, key_id: FromPath[str]) -> KeyInfo:
    """Change a key's priority, weight or limits."""
    key_id, change = checked_id(key_id, "key"), await body_as(request, KeyPatch)
    return await _current_view(fleet, await fleet.run(key_commands.update, key_id, change, actor(request)))


@delete("/{key_id:str}", status_code=200, operation_id="revoke_key")
async def revoke_key(
    fleet: NamedDependency[Fleet], access: NamedDependency[Access], request: AnyRequest, key_id: FromPath[str]
) -> KeyInfo:
    """Revoke a key, and so end its sessions. It stays in the list."""
    return _key_view(await fleet.run(key_commands.revoke, checked_id(key_id, "key"), access, actor(request)), {})


async def _admins_only(connection: ASGIConnection[Any, Any, Any, Any], _handler: object) -> None:
    connection.state.caller.require("change")


async def _current_view(fleet: Fleet, key: Key) -> KeyInfo:
    with suppress(StoreUnavailable):  # a new key's secret must be shown all the same
        return _key_view(key, (await fleet.database.read(quotas.remaining, [key])).get(key.id, {}))
    return _key_view(key, {})


def _key_view(key: Key, remaining: dict[str, int]) -> KeyInfo:
    return KeyInfo(
        id=key.id,
        name=key.name,
        role=key.role,
        models=key.models,
        state=key.state(time.time()),
        hint=key.hint,
        created_at=moment(key.created_at),
        created_by=key.created_by,
        expires_at=moment(key.expires_at),
        revoked_at=moment(key.revoked_at),
        priority=key.priority,
        weight=key.weight,
        limits=key.limits,
        remaining=remaining,
    )


routes = Router(
    "/keys",
    tags=["keys"],
    guards=[_admins_only],
    route_handlers=[list_keys, create_key, get_key, update_key, revoke_key],
)
