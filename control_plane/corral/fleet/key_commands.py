"""Making and revoking Corral's own keys."""

import uuid
from dataclasses import dataclass, field, replace

from msgspec.structs import asdict

from corral.domain.access import Access
from corral.domain.errors import Conflict, NotFound
from corral.domain.keys import NO_LIMITS, SYSTEM, Key, KeyPatch, KeyRequest, hash_secret, new_secret
from corral.store import events, keys, quotas
from corral.store.database import Transaction

_HINT_LENGTH = 4


@dataclass(frozen=True)
class NewKey:
    key: Key
    secret: str = field(repr=False)


def create(tx: Transaction, request: KeyRequest, actor: str) -> NewKey:
    name = request.name.strip()
    if any(key.name.casefold() == name.casefold() for key in _active(tx)):
        raise Conflict(f"An active key is already named {name!r}", code="key_already_exists", param="name")
    return _make(tx, request, actor)


def ensure_admin(tx: Transaction) -> str | None:
    """The secret of a new admin key, unless there is an active one."""
    if any(key.role == "admin" for key in _active(tx)):
        return None
    return _make(tx, KeyRequest("admin", "admin"), SYSTEM).secret


def require(tx: Transaction, key_id: str) -> Key:
    key = next((key for key in keys.every(tx) if key.id == key_id), None)
    if key is None:
        raise NotFound(f"No key has the id {key_id}", code="key_not_found")
    return key


def update(tx: Transaction, key_id: str, patch: KeyPatch, actor: str) -> Key:
    before = require(tx, key_id)
    if (state := before.state(tx.now)) != "active":
        raise Conflict(f"The key {before.name!r} is {state}, so it cannot be changed", code="key_not_active")
    if (key := patch.applied_to(before)) == before:
        return key
    keys.update_limits(tx, key)
    if before.limits == NO_LIMITS:  # routers have not been counting, so their earlier claims are out of date
        quotas.reset(tx, key.id)
    events.record(tx, "key.updated", f"The key {key.name!r} now has {_describe_limits(key)}", actor=actor)
    return key


def revoke(tx: Transaction, key_id: str, access: Access, actor: str) -> Key:
    key = require(tx, key_id)
    if key.revoked_at is not None:
        return key
    is_last_admin = [other for other in _active(tx) if other.role == "admin"] == [key]
    if is_last_admin and access.admin_needs_key and not access.has_set_key("admin"):
        raise Conflict(f"{key.name!r} is the last admin key; make another first", code="last_admin_key")
    keys.revoke(tx, key.id)
    events.record(tx, "key.revoked", f"The {key.role} key {key.name!r} was revoked", actor=actor)
    return replace(key, revoked_at=tx.now)


def creation_warning(key: Key, access: Access) -> str | None:
    if key.role != "inference":
        is_open = not access.admin_needs_key
        return "The admin API and UI stay open on loopback until CORRAL_ADMIN_KEY is set" if is_open else None
    known = access.snapshot()
    unknown = [name for name in key.models if not (known.find_model(name) or name in known.routes)]
    return f"No worker serves {', '.join(unknown)} yet" if unknown else None


def _active(tx: Transaction) -> list[Key]:
    return [key for key in keys.every(tx) if key.state(tx.now) == "active"]


def _make(tx: Transaction, request: KeyRequest, actor: str) -> NewKey:
    secret = new_secret()
    key = Key(
        id=str(uuid.uuid4()),
        hash=hash_secret(secret),
        name=request.name.strip(),
        role=request.role,
        models=tuple(dict.fromkeys(request.models)),
        hint=secret[-_HINT_LENGTH:],
        created_at=tx.now,
        created_by=actor,
        expires_at=request.expiry(tx.now),
        revoked_at=None,
        priority=request.priority,
        weight=request.weight,
        limits=request.limits or NO_LIMITS,
    )
    keys.insert(tx, key)
    limit = f", for {', '.join(key.models)}" if key.models else ""
    if (key.priority, key.weight, key.limits) != ("standard", 1, NO_LIMITS):
        limit += f", with {_describe_limits(key)}"
    events.record(tx, "key.created", f"The {key.role} key {key.name!r} was made{limit}", actor=actor)
    return NewKey(key, secret)


def _describe_limits(key: Key) -> str:
    limits = ", ".join(f"{name} {value:,}" for name, value in asdict(key.limits).items() if value)
    return f"the priority {key.priority}, the weight {key.weight:g}, and {limits or 'no limits'}"
