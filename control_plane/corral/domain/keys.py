"""Corral's own API keys."""

import hashlib
import secrets
from dataclasses import dataclass, replace
from datetime import datetime
from typing import Annotated, Literal, get_args

import msgspec
from msgspec import UNSET, Meta, UnsetType

from corral.domain.decoding import Input
from corral.domain.errors import InvalidRequest
from corral.domain.specs import Name

KeyRole = Literal["admin", "viewer", "inference"]
KeyState = Literal["active", "expired", "revoked"]
KEY_ROLES: tuple[KeyRole, ...] = get_args(KeyRole)
PriorityClass = Literal["interactive", "standard", "batch"]
#: Highest first.
PRIORITY_CLASSES: tuple[PriorityClass, ...] = get_args(PriorityClass)
Weight = Annotated[float, Meta(ge=0.001, le=1_000_000, description="Its share of a queue, within its class.")]
_Requests = Annotated[int, Meta(ge=1, le=10**9)]
_Tokens = Annotated[int, Meta(ge=1, le=10**12)]
_Concurrent = Annotated[int, Meta(ge=1, le=10**6)]
_MonthlyTokens = Annotated[int, Meta(ge=1, le=10**15)]

# Names in the audit log that stand for no stored key.
ANONYMOUS, SYSTEM = "anonymous", "system"
ADMIN_SETTING, INFERENCE_SETTING = "CORRAL_ADMIN_KEY", "CORRAL_API_KEY"
SERVE_COMMAND, UP_COMMAND = "corral serve", "corral up"
_RESERVED = {name.lower() for name in (ANONYMOUS, SYSTEM, ADMIN_SETTING, INFERENCE_SETTING, SERVE_COMMAND, UP_COMMAND)}
_LONGEST_NAME = 64
_LONGEST_LIFE_SECS = 100 * 365 * 86_400


def new_secret() -> str:
    return f"corral-{secrets.token_urlsafe(32)}"


def hash_secret(secret: str) -> str:
    return hashlib.sha256(secret.encode(errors="replace")).hexdigest()


class Limits(Input, frozen=True):
    """For all routers together. Tokens are those of prompts and answers. Null is no limit."""

    requests_per_minute: _Requests | None = None
    tokens_per_minute: _Tokens | None = None
    max_concurrent: _Concurrent | None = None
    tokens_per_month: _MonthlyTokens | None = None


NO_LIMITS = Limits()


class LimitsPatch(Input, frozen=True):
    requests_per_minute: _Requests | UnsetType | None = UNSET
    tokens_per_minute: _Tokens | UnsetType | None = UNSET
    max_concurrent: _Concurrent | UnsetType | None = UNSET
    tokens_per_month: _MonthlyTokens | UnsetType | None = UNSET


class KeyPatch(Input, frozen=True):
    """Fields to change. Limits are merged: null removes one, and `limits: null` removes all."""

    priority: PriorityClass | None = None
    weight: Weight | None = None
    limits: LimitsPatch | None = LimitsPatch()

    def applied_to(self, key: "Key") -> "Key":
        limits = (
            Limits(**msgspec.to_builtins(key.limits) | msgspec.to_builtins(self.limits)) if self.limits else NO_LIMITS
        )
        changed = replace(key, priority=self.priority or key.priority, weight=self.weight or key.weight, limits=limits)
        _refuse_for_viewer(changed)
        return changed


class KeyRequest(Input, frozen=True):
    """A key to make. An inference key with `models` can use only those."""

    name: str
    role: KeyRole
    models: tuple[Name, ...] = ()
    expires_at: Annotated[datetime, Meta(tz=True)] | None = None
    expires_in_secs: Annotated[float, Meta(gt=0, le=_LONGEST_LIFE_SECS)] | None = None
    priority: PriorityClass = "standard"
    weight: Weight = 1.0
    limits: Limits | None = None

    def __post_init__(self) -> None:
        _refuse_for_viewer(self)
        if not (0 < len(self.name.strip()) <= _LONGEST_NAME and self.name.isprintable()):
            raise InvalidRequest(f"A key's name has 1 to {_LONGEST_NAME} characters, on one line", param="name")
        if self.name.strip().lower() in _RESERVED:
            raise InvalidRequest(f"{self.name!r} has another meaning in the audit log; pick another name", param="name")
        if self.models and self.role != "inference":
            raise InvalidRequest("Only an inference key can be limited to models", param="models")
        if self.expires_at and self.expires_in_secs:
            raise InvalidRequest("Give expires_at or expires_in_secs, not both", param="expires_at")

    def expiry(self, now: float) -> float | None:
        if self.expires_at is None:
            return self.expires_in_secs and now + self.expires_in_secs
        if not 0 < self.expires_at.timestamp() - now <= _LONGEST_LIFE_SECS:
            raise InvalidRequest("The expiry must lie in the future, within 100 years", param="expires_at")
        return self.expires_at.timestamp()


@dataclass(frozen=True, slots=True)
class Key:
    id: str
    hash: str
    name: str
    role: KeyRole
    models: tuple[str, ...]
    #: The secret's last characters, by which its holder can tell it from others.
    hint: str
    created_at: float
    created_by: str
    expires_at: float | None
    revoked_at: float | None
    priority: PriorityClass = "standard"
    weight: float = 1.0
    limits: Limits = NO_LIMITS

    def state(self, now: float) -> KeyState:
        if self.revoked_at is not None:
            return "revoked"
        return "expired" if self.expires_at is not None and self.expires_at <= now else "active"


def _refuse_for_viewer(key: Key | KeyRequest) -> None:
    given = {
        "priority": key.priority != "standard",
        "weight": key.weight != 1,
        "limits": key.limits not in (None, NO_LIMITS),
    }
    if key.role == "viewer" and (name := next((name for name in given if given[name]), None)):
        raise InvalidRequest(f"A viewer key cannot call models, so it has no {name}", param=name)
