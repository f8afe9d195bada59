"""Worker URLs: one spelling for each place where an engine can listen."""

import ipaddress
import re
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from typing import Literal
from urllib.parse import urlsplit

from corral.domain.errors import InvalidRequest

ConnectionMode = Literal["http", "grpc"]

# In the order in which they are tried for a URL without a scheme.
DEFAULT_PORTS = {"http": 80, "grpc": 80, "https": 443, "grpcs": 443}
_HOST_NAME = re.compile(r"[a-z0-9_-]{1,63}(\.[a-z0-9_-]{1,63})*")
MAX_URL_LENGTH = 2000


@dataclass(frozen=True)
class Address:
    scheme: str | None
    host: str
    port: int
    path: str = ""

    @property
    def authority(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"

    @property
    def identity(self) -> str:
        """Equal for two URLs of one engine. A port speaks one protocol, so the scheme is no part of it."""
        return self.authority + self.path

    @cached_property
    def url(self) -> str:
        if self.scheme is None:
            return self.identity
        return f"{self.scheme}://{self.identity}"

    @property
    def mode(self) -> ConnectionMode | None:
        if self.scheme is None:
            return None
        return "grpc" if self.scheme.startswith("grpc") else "http"

    def with_scheme(self, scheme: str) -> "Address":
        return replace(self, scheme=scheme)


@lru_cache(maxsize=32_768)
def parse_address(url: str) -> Address:
    try:
        return _parse(url.strip())
    except ValueError as error:
        # Whatever stands before an @ or after a ? may be a secret.
        shown = re.sub(r"[^/]*@", "…@", url).partition("?")[0][:200]
        raise InvalidRequest(f"Bad worker URL {shown!r}: {error}", code="invalid_url", param="url") from None


def _parse(url: str) -> Address:
    if len(url) > MAX_URL_LENGTH:
        raise ValueError(f"it is longer than {MAX_URL_LENGTH} characters")
    if not url.isprintable() or " " in url:
        raise ValueError("it holds a space or a control character")
    parts = urlsplit(url if "://" in url else f"//{url}")
    scheme = parts.scheme or None
    if scheme is not None and scheme not in DEFAULT_PORTS:
        raise ValueError(f"the scheme {scheme!r} is not supported; use {', '.join(DEFAULT_PORTS)}, or none")
    if "@" in parts.netloc:
        raise ValueError("credentials do not belong in the URL; use api_key")
    if parts.query or parts.fragment:
        raise ValueError("it must not have a query or a fragment")
    host = _normal_host(parts.hostname)
    try:
        port = DEFAULT_PORTS.get(parts.scheme) if parts.port is None else parts.port
    except ValueError:
        port = 0
    if port is None:
        raise ValueError("it needs a scheme or a port, as in http://host or host:8000")
    if port == 0:
        raise ValueError("the port must be a number from 1 to 65535")
    # People paste OpenAI base URLs, which end in /v1.
    address = Address(scheme, host, port, re.sub(r"(/|/v1)+$", "", parts.path))
    if address.mode == "grpc" and address.path:
        raise ValueError("a gRPC URL has no path")
    # This spelling is stored, and PostgreSQL cannot index much more.
    if len(address.url.encode()) > MAX_URL_LENGTH:
        raise ValueError(f"written out, it is longer than {MAX_URL_LENGTH} bytes")
    return address


def _normal_host(host: str | None) -> str:
    if not host:
        raise ValueError("it has no host")
    if ":" in host or host.replace(".", "").isdigit():
        return str(ipaddress.ip_address(host))
    name = host if host.isascii() else host.encode("idna").decode()
    if not _HOST_NAME.fullmatch(name.removesuffix(".")):
        raise ValueError(f"{host!r} is not a host name")
    return name


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host.lower() == "localhost"
