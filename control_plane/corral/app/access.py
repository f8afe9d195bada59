"""Who may call what."""

import hashlib
import hmac
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal
from urllib.parse import urlsplit

from corral.domain.address import is_loopback
from corral.domain.errors import InvalidRequest

Area = Literal["admin", "inference", "health"]


def hash_key(key: str) -> str:
    return hashlib.sha256(key.encode(errors="replace")).hexdigest()


@dataclass(frozen=True)
class Access:
    on_loopback: bool
    admin_hash: str | None
    inference_hash: str | None
    allow_anonymous_inference: bool

    @property
    def inference_needs_key(self) -> bool:
        return self.inference_hash is not None or not (self.on_loopback or self.allow_anonymous_inference)

    def admit(self, area: Area, headers: Mapping[str, str]) -> str:
        """The caller's name for the audit log. Raises if the request is refused."""
        scheme, _, token = headers.get("authorization", "").partition(" ")
        key = token.strip() if scheme.lower() == "bearer" else None
        if _matches(key, self.admin_hash):
            return "admin"
        if area == "inference" and _matches(key, self.inference_hash):
            return "inference"
        if area == "admin" and self.admin_hash:
            raise _needs_key("the admin key", key)
        if area == "inference" and self.inference_needs_key:
            raise _needs_key("an API key", key)
        if self.on_loopback and not (area == "health" and self.admin_hash):
            _refuse_foreign(headers)
        return "anonymous"


def _matches(key: str | None, stored_hash: str | None) -> bool:
    return key is not None and stored_hash is not None and hmac.compare_digest(hash_key(key), stored_hash)


def _needs_key(which: str, given: str | None) -> InvalidRequest:
    problem = "The key is not valid here" if given else "No key was given"
    return InvalidRequest(f"{problem}: send {which} as `Authorization: Bearer KEY`", code="invalid_api_key", status=401)


def _refuse_foreign(headers: Mapping[str, str]) -> None:
    """Without a key, being local is the only credential. A web page must not borrow it from a browser."""
    host = headers.get("host", "localhost")
    port = _local_port(f"//{host}")
    if port is None:
        message = f"The Host {host!r} is not local. To serve under another name, set a key and send it"
        raise InvalidRequest(message, code="foreign_host", status=403)
    origin = headers.get("origin")
    if origin is not None and _local_port(origin) != port:
        raise InvalidRequest(f"Requests from the Origin {origin!r} are refused", code="foreign_origin", status=403)


def _local_port(url: str) -> int | None:
    try:
        parts = urlsplit(url)
        return (parts.port or 80) if is_loopback(parts.hostname or "") and "@" not in parts.netloc else None
    except ValueError:
        return None
