"""PostgreSQL, for a control plane on several machines."""

import time
from functools import partial
from typing import Any

import psycopg
import sqlalchemy as sa

from corral.domain.errors import StartupError
from corral.store import migrating
from corral.store.calls import TIMEOUT_SECS, StoreUnavailable
from corral.store.database import Backend, Begun
from corral.store.postgres_connection import BoundedConnection
from corral.store.tables import metadata, traffic

_WRITE_LOCK = f"pg_advisory_xact_lock({int.from_bytes(b'corral')})"
# pg_restore drops the keys before any table, and adds them after all the rows, with the foreign keys last.
_IS_WHOLE = " AND ".join(
    [
        *(f"to_regclass('pk_{name}') IS NOT NULL" for name in metadata.tables),
        "(SELECT count(*) FROM pg_constraint WHERE conrelid = to_regclass('traffic') AND contype = 'f')"
        f" >= {len(traffic.foreign_keys)}",
    ]
)
# The incarnation changes with the server's process, and when the registry is made again or truncated.
_BEGIN = f"""
    SELECT {_IS_WHOLE}, extract(epoch FROM clock_timestamp())::float8, concat_ws(
        '/',
        extract(epoch FROM pg_postmaster_start_time()),
        (SELECT oid FROM pg_database WHERE datname = current_database()),
        to_regclass('registry')::oid,
        pg_relation_filenode(to_regclass('registry'))
    )"""
_BEGIN_WRITE = f"{_BEGIN} FROM {_WRITE_LOCK}"
_IS_ACTIVE = sa.text("SELECT 1 FROM pg_stat_activity WHERE pid = :pid AND state = 'active'")
_CONNECTION_DEFAULTS = {"connect_timeout": "5", "tcp_user_timeout": "15000", "keepalives_idle": "10"}
# The encoding would default to the database's. With SQL_ASCII, which initdb picks in the C locale, text comes as bytes.
_CONNECTION_SETTINGS = {"target_session_attrs": "read-write", "client_encoding": "utf8"}
# Each dead host in a list costs this much, and a router must find the new one within a lease's time.
_FAILOVER_DEFAULTS = {"connect_timeout": "3"}
_SESSION_SETTINGS = (
    f"SET lock_timeout = '{TIMEOUT_SECS:g}s';"
    # A process that freezes while it holds the write lock must not hold up the others.
    "SET idle_in_transaction_session_timeout = '10s';"
    # Tables can grow a thousandfold in one apply, and a plan made while they were empty would scan them whole.
    "SET enable_seqscan = off;"
    # Without sequential scans, plans look costly enough for JIT, which takes far longer than running them.
    "SET jit = off"
)
_SCHEMA_ERRORS = (psycopg.errors.UndefinedTable, psycopg.errors.UndefinedColumn)


class Postgres(Backend):
    def __init__(self, url: sa.URL, name: str) -> None:
        """The name is for messages, and holds no password. Nothing connects yet."""
        self.name = name
        defaults = _CONNECTION_DEFAULTS | (_FAILOVER_DEFAULTS if "host" in url.query else {})
        query = defaults | dict(url.query) | _CONNECTION_SETTINGS
        self.engine = sa.create_engine(url.set(drivername="postgresql+psycopg", query=query), hide_parameters=True)
        sa.event.listen(self.engine, "do_connect", _connect)
        sa.event.listen(self.engine, "connect", _configure)
        sa.event.listen(self.engine, "checkout", _require_writable)

    def open(self) -> None:
        """Connect, and bring the schema up to date."""
        try:
            with self.connect() as connection:
                with connection.begin():
                    is_current = migrating.is_current(connection)
                if not is_current:
                    self._migrate(connection)
        except sa.exc.DBAPIError as error:
            raise StartupError(f"Cannot open the database {self.name}: {self.explain(error)}") from None

    def begin_read(self, connection: sa.Connection) -> Begun:
        connection.exec_driver_sql("SET TRANSACTION ISOLATION LEVEL REPEATABLE READ, READ ONLY")
        return _begin(connection, _BEGIN)

    def begin_write(self, connection: sa.Connection) -> Begun:
        return _begin(connection, _BEGIN_WRITE)

    def lock(self, connection: sa.Connection) -> None:
        """Take the write lock for the transaction, whether or not there is a schema."""
        connection.exec_driver_sql(f"SELECT {_WRITE_LOCK}")

    def connect(self) -> sa.Connection:
        try:
            return self.engine.connect()
        except sa.exc.InvalidRequestError:  # the pool's new connections failed their checks too
            raise StoreUnavailable.because("it is read-only, or gives no answer") from None

    def is_outage(self, error: sa.exc.DBAPIError) -> bool:
        return super().is_outage(error) or isinstance(error.orig, _SCHEMA_ERRORS)

    def _migrate(self, connection: sa.Connection) -> None:
        """This process's migration, or another's, may take as long as the server shows that it is working on it."""
        driver = connection.connection.driver_connection
        assert isinstance(driver, BoundedConnection)
        pid = connection.exec_driver_sql("SELECT pg_backend_pid()").scalar_one()
        driver.is_working = partial(self._is_active, pid)
        connection.exec_driver_sql("SET LOCAL lock_timeout = '30min'")
        self.lock(connection)
        migrating.refuse_unknown_schema(connection, self.name)
        migrating.upgrade(connection)
        connection.commit()
        driver.is_working = None

    def _is_active(self, pid: int) -> bool:
        try:
            with self.connect() as connection:
                return connection.execute(_IS_ACTIVE, {"pid": pid}).first() is not None
        except (sa.exc.DBAPIError, StoreUnavailable):
            return False


def _begin(connection: sa.Connection, statement: str) -> Begun:
    is_whole, clock, incarnation = connection.exec_driver_sql(statement).one()
    if not is_whole:
        raise StoreUnavailable.because("its schema is incomplete, as during a restore")
    return Begun(clock - time.time(), incarnation)


def _connect(_dialect: Any, _record: Any, arguments: list[Any], options: dict[str, Any]) -> BoundedConnection:
    return BoundedConnection.connect(*arguments, **options)


def _configure(connection: BoundedConnection, _record: Any) -> None:
    connection.execute(_SESSION_SETTINGS)
    connection.commit()


def _require_writable(connection: BoundedConnection, _record: Any, _proxy: Any) -> None:
    # For reads too: a demoted host no longer hears of changes. The pool then reconnects, to the writable host.
    if not connection.is_writable():
        raise sa.exc.InvalidatePoolError
