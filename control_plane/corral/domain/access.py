"""Who may call what."""

import time
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from functools import lru_cache
from typing import Literal
from urllib.parse import urlsplit

from corral.domain.address import is_loopback
from corral.domain.errors import InvalidRequest
from corral.domain.keys import ANONYMOUS, SYSTEM, KeyRole, PriorityClass, hash_secret
from corral.domain.snapshot import Snapshot

Need = Literal["nothing", "infer", "view", "change"]

ANY_ORIGIN = "*"

_ROLES_FOR: dict[Need, tuple[KeyRole, ...]] = {
    "infer": ("admin", "inference"),
    "view": ("admin", "viewer"),
    "change": ("admin",),
}


@dataclass(frozen=True, slots=True)
class Caller:
    #: As the audit log shows it.
    name: str
    #: None without a key, which gets in only where all is open.
    role: KeyRole | None = None
    #: The only models that it may use, if it is limited.
    models: tuple[str, ...] = ()
    #: None without a stored key.
    key_id: str | None = None
    priority: PriorityClass = "standard"
    weight: float = 1.0

    @property
    def id(self) -> str:
        """What its usage is counted under. A revoked key's name can be used again."""
        return self.key_id or self.name

    @property
    def may_change(self) -> bool:
        return self.role in (None, "admin")

    def require(self, need: Need) -> None:
        if self.role is not None and self.role not in _ROLES_FOR[need]:
            message = f"The key {self.name!r} has the role {self.role}, and this needs {' or '.join(_ROLES_FOR[need])}"
            raise InvalidRequest(message, code="permission_denied", status=403)


NOBODY = Caller(ANONYMOUS)


@dataclass(frozen=True)
class Access:
    """Decides from memory alone, so that keys keep working while the database is down."""

    on_loopback: bool
    #: The keys in this process's settings, by hash.
    set_keys: Mapping[str, Caller]
    allow_anonymous_inference: bool
    snapshot: Callable[[], Snapshot]
    #: Pages of these origins count as local. ANY_ORIGIN names none, or every site could use a keyless Corral.
    cors_origins: Collection[str] = ()
    serves_tls: bool = False

    def has_set_key(self, role: KeyRole) -> bool:
        return any(caller.role == role for caller in self.set_keys.values())

    @property
    def admin_needs_key(self) -> bool:
        return not self.on_loopback or self.has_set_key("admin")

    @property
    def inference_needs_key(self) -> bool:
        stored = self.snapshot().inference_keys
        if self.allow_anonymous_inference:
            return self.has_set_key("inference") or any(key.state(time.time()) == "active" for key in stored)
        # Dead keys count, or revoking the last one would let everybody in.
        return not self.on_loopback or bool(stored) or self.has_set_key("inference")

    def admit(self, need: Need, secret: str | None, headers: Mapping[str, str]) -> Caller:
        """Raises if the request is refused."""
        if need == "nothing":
            if not self.admin_needs_key:
                self._refuse_foreign(headers)
            return NOBODY
        caller = self.identify(secret) if secret else None
        # Where no key is needed, one that is meant for the other API does no harm.
        is_stray = caller is None or caller.role == ("viewer" if need == "infer" else "inference")
        if is_stray and not (self.inference_needs_key if need == "infer" else self.admin_needs_key):
            if self.on_loopback:
                self._refuse_foreign(headers)
            return NOBODY
        if caller is None:
            problem = "The key is not valid" if secret else "No key was given"
            raise unauthorized(f"{problem}: send an {' or '.join(_ROLES_FOR[need])} key as `Authorization: Bearer KEY`")
        caller.require(need)
        return caller

    def identify(self, secret: str) -> Caller | None:
        """None if the key is unknown. Raises if it is no longer good."""
        digest = hash_secret(secret)
        key = self.snapshot().keys.get(digest)
        if key is None or digest in self.set_keys:
            return self.set_keys.get(digest)
        if key.created_by == SYSTEM and self.has_set_key("admin"):
            raise unauthorized("This key was made at start-up, and CORRAL_ADMIN_KEY has taken its place")
        if (state := key.state(time.time())) != "active":
            raise unauthorized(f"The key {key.name!r} {'has expired' if state == 'expired' else 'was revoked'}")
        return Caller(key.name, key.role, key.models, key.id, key.priority, key.weight)

    def _refuse_foreign(self, headers: Mapping[str, str]) -> None:
        """Without a key, being local is the only credential. A web page must not borrow it from a browser."""
        host = headers.get("host", "localhost")
        port = _local_port(f"//{host}")
        if port is None:
            message = f"The Host {host!r} is not local. To serve under another name, set a key and send it"
            raise InvalidRequest(message, code="foreign_host", status=403)
        origin = headers.get("origin")
        if origin is None or (origin != ANY_ORIGIN and origin in self.cors_origins):
            return
        # With no port written, http://localhost and https://localhost differ by their scheme alone.
        if _local_port(origin) != port or (self.serves_tls and not origin.startswith("https:")):
            message = f"Requests from the Origin {origin!r} are refused"
            if ANY_ORIGIN in self.cors_origins:
                message += " without a key. Set a key and send it, or name the origin in --cors-allowed-origins"
            raise InvalidRequest(message, code="foreign_origin", status=403)


def bearer(headers: Mapping[str, str]) -> str | None:
    scheme, _, token = headers.get("authorization", "").partition(" ")
    # Anthropic's clients send the second.
    return token.strip() if scheme.lower() == "bearer" else headers.get("x-api-key")


def unauthorized(message: str) -> InvalidRequest:
    return InvalidRequest(message, code="invalid_api_key", status=401)


@lru_cache(maxsize=64)
def _local_port(url: str) -> int | None:
    try:
        parts = urlsplit(url)
        return (parts.port or 80) if is_loopback(parts.hostname or "") and "@" not in parts.netloc else None
    except ValueError:
        return None
