"""Reading --redis-url. The client takes any option from a URL, and fails on it only when it connects."""

import math
from collections.abc import Callable
from typing import Any

from redis.asyncio import ConnectionPool
from redis.asyncio.connection import parse_url
from redis.exceptions import RedisError

from corral.domain.errors import StartupError

TIMEOUT_SECS = 5

_MIN_CONNECTIONS = 4


def _is_timeout(secs: float) -> bool:
    return 0 < secs < math.inf


def _is_any(_value: Any) -> bool:
    return True


# The client's other options take Python objects, or change the replies that arq reads.
_CHECKS: dict[str, Callable[[Any], bool]] = {
    **dict.fromkeys(("connection_class", "path", "port", "username", "password", "client_name"), _is_any),
    **dict.fromkeys(("lib_name", "lib_version", "socket_keepalive", "retry_on_timeout", "encoding_errors"), _is_any),
    **dict.fromkeys(("ssl_keyfile", "ssl_certfile", "ssl_cert_reqs", "ssl_ca_certs", "ssl_ca_data"), _is_any),
    **dict.fromkeys(("ssl_check_hostname", "ssl_ciphers"), _is_any),
    "host": lambda host: bool(host.encode("idna")),
    "db": lambda number: number >= 0,
    "protocol": lambda version: version in ("2", "3"),
    "encoding": lambda name: "corral".encode(name) == b"corral",
    "health_check_interval": lambda secs: secs >= 0,
    "max_connections": lambda count: count >= _MIN_CONNECTIONS,
    "socket_timeout": _is_timeout,
    "socket_connect_timeout": _is_timeout,
}


def open_pool(url: str) -> ConnectionPool:
    """Connects to nothing. No error quotes a value, which may be part of a password."""
    try:
        options: dict[str, Any] = dict(parse_url(url.strip()))
    except ValueError:
        message = "--redis-url must look like redis://:password@host:6379/0, with numbers where its options need them"
        raise StartupError(message) from None
    for name, value in options.items():
        if name not in _CHECKS:
            raise StartupError(f"--redis-url has the option {name!r}, which Corral's Redis client does not take")
        if not _passes(_CHECKS[name], value):
            raise StartupError(f"--redis-url has a value for {name!r} that Corral's Redis client does not take")
    try:
        timeouts: dict[str, Any] = {"socket_connect_timeout": TIMEOUT_SECS, "socket_timeout": TIMEOUT_SECS}
        pool = ConnectionPool(**timeouts | options)
        connection = pool.make_connection()  # type: ignore[no-untyped-call]
        if tls := getattr(connection, "ssl_context", None):
            tls.get()
    except (TypeError, ValueError, RedisError, OSError):
        names = ", ".join(sorted(options.keys() - {"connection_class", "host", "username", "password", "db"}))
        raise StartupError(f"The Redis client rejects --redis-url. Check its scheme, and: {names}") from None
    return pool


def _passes(check: Callable[[Any], bool], value: Any) -> bool:
    try:
        return check(value)
    except (LookupError, ValueError):
        return False
