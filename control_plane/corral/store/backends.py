"""Choosing the database."""

from pathlib import Path

import sqlalchemy as sa

from corral.domain.errors import StartupError
from corral.store.database import Backend
from corral.store.postgres import Postgres
from corral.store.sqlite import Sqlite


def open_url(url: str) -> Backend:
    try:
        parsed = sa.make_url(url.strip())
    except (sa.exc.ArgumentError, ValueError):
        parsed = sa.URL.create("")
    kind = parsed.drivername.lower().partition("+")[0]
    if kind in ("postgresql", "postgres"):
        return Postgres(parsed)
    if kind == "sqlite" and parsed.database not in (None, "", ":memory:"):
        return Sqlite(Path(str(parsed.database)))
    raise StartupError("--database-url must look like postgresql://user:password@host:5432/name or sqlite:///file")
