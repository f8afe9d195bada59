"""Choosing the database."""

import re
from contextlib import suppress
from pathlib import Path
from urllib.parse import unquote

import sqlalchemy as sa

from corral.domain.errors import StartupError
from corral.store.database import Backend
from corral.store.postgres import Postgres
from corral.store.sqlite import Sqlite

_POSTGRES = ("postgresql", "postgres")
_URL = re.compile(r"(?P<start>[\w+]+://(?:[^:/]*(?::[^@]*)?@)?)(?P<hosts>[^/?]*)(?P<rest>.*)", re.DOTALL)
_HOST = re.compile(r"(?:\[(?P<ipv6>[^\]@]+)\]|(?P<name>[^:@\[\]]*))(?::(?P<port>[0-9]*))?")


def open_url(url: str) -> Backend:
    url = url.strip()
    try:
        if _kind(url) in _POSTGRES:
            postgres = Postgres(*read_postgres_url(url))
            postgres.open()
            return postgres
        if _kind(url) == "sqlite" and (path := sa.make_url(url).database) and path != ":memory:":
            return Sqlite(Path(path))
    except (sa.exc.ArgumentError, ValueError):
        pass  # its message may quote the password
    raise StartupError("--database-url must look like postgresql://user:password@host:5432/name or sqlite:///file")


def postgres_at(url: str) -> Postgres:
    """Not yet opened, and so not migrated."""
    with suppress(sa.exc.ArgumentError, ValueError):
        if _kind(url := url.strip()) in _POSTGRES:
            return Postgres(*read_postgres_url(url))
    raise StartupError("The target must look like postgresql://user:password@host:5432/name")


def _kind(url: str) -> str:
    return url.partition("://")[0].lower().partition("+")[0]


def read_postgres_url(url: str) -> tuple[sa.URL, str]:
    """The URL, with libpq's list of hosts moved to where SQLAlchemy takes one, and a name with no password."""
    if not (parts := _URL.fullmatch(url)):
        raise ValueError("not a URL")
    listed = parts["hosts"].split(",")
    hosts = [host for host in map(_HOST.fullmatch, listed) if host]
    if len(hosts) < len(listed):
        raise ValueError("not a list of hosts")
    parsed = sa.make_url(parts["start"] + parts["rest"])
    name = f"postgresql://{parts['hosts']}/{parsed.database or ''}"
    names, ports = [unquote(host["ipv6"] or host["name"]) for host in hosts], [host["port"] or "" for host in hosts]
    if len(hosts) == 1:
        return parsed.set(host=names[0] or None, port=int(ports[0]) if ports[0] else None), name
    default_port = parsed.query.get("port", "5432")
    query = {"host": ",".join(names), "port": ",".join(port or str(default_port) for port in ports)}
    return parsed.update_query_dict(query), name
