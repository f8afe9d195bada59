"""PostgreSQL, for a control plane on several machines."""

import time
from typing import Any

import sqlalchemy as sa

from corral.domain.errors import StartupError
from corral.store import migrating
from corral.store.database import Backend

_CLOCK = "SELECT extract(epoch FROM clock_timestamp())::float8"
_TAKE_WRITE_LOCK = f"{_CLOCK} FROM pg_advisory_xact_lock({int.from_bytes(b'corral')})"
_CONNECTION_DEFAULTS = {"connect_timeout": "5", "tcp_user_timeout": "15000", "keepalives_idle": "10"}
_SESSION_SETTINGS = (
    "SET lock_timeout = '15s';"
    # A process that freezes while it holds the write lock must not hold up the others.
    "SET idle_in_transaction_session_timeout = '10s';"
    # Tables can grow a thousandfold in one apply, and a plan made while they were empty would scan them whole.
    "SET enable_seqscan = off;"
    # That makes any scan that remains look costly enough to compile, which takes far longer than running it.
    "SET jit = off"
)


class Postgres(Backend):
    def __init__(self, url: sa.URL) -> None:
        name = url.set(query={}).render_as_string(hide_password=True)
        url = url.set(drivername="postgresql+psycopg", query=_CONNECTION_DEFAULTS | dict(url.query))
        self.engine = sa.create_engine(url, hide_parameters=True, pool_pre_ping=True)
        sa.event.listen(self.engine, "connect", _configure)
        try:
            with self.engine.begin() as connection:
                # Another process may be in the middle of a long migration.
                connection.exec_driver_sql("SET LOCAL lock_timeout = 0")
                self.begin_write(connection)
                migrating.refuse_unknown_schema(connection, name)
                migrating.upgrade(connection)
        except sa.exc.DBAPIError as error:
            raise StartupError(f"Cannot open the database {name}: {self.explain(error)}") from None

    def begin_read(self, connection: sa.Connection) -> float:
        connection.exec_driver_sql("SET TRANSACTION ISOLATION LEVEL REPEATABLE READ, READ ONLY")
        return _clock_offset(connection, _CLOCK)

    def begin_write(self, connection: sa.Connection) -> float:
        return _clock_offset(connection, _TAKE_WRITE_LOCK)


def _clock_offset(connection: sa.Connection, statement: str) -> float:
    return float(connection.exec_driver_sql(statement).scalar_one()) - time.time()


def _configure(connection: Any, _record: Any) -> None:
    connection.execute(_SESSION_SETTINGS)
    connection.commit()
