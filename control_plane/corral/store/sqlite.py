"""SQLite, for a control plane on one machine."""

import sqlite3
import time
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any

import sqlalchemy as sa

from corral.domain.errors import StartupError
from corral.store import migrating
from corral.store.calls import StoreUnavailable
from corral.store.database import Backend, Begun
from corral.store.sqlite_files import SqliteFiles

_BUSY_TIMEOUT_SECS = 10
_DAMAGE = (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB)


class Sqlite(Backend):
    def __init__(self, path: Path) -> None:
        self._path = path
        self.engine = sa.create_engine(sa.URL.create("sqlite", database=str(path)), hide_parameters=True)
        sa.event.listen(self.engine, "connect", _configure)
        try:
            with ExitStack() as stack:
                stack.callback(self.engine.dispose)
                self._kept = ExitStack()
                sa.event.listen(self.engine, "engine_disposed", lambda _: self._kept.close())
                self._files = SqliteFiles(path)
                self._kept.callback(self._files.release_database_file)
                self._kept.callback(self._files.close)
                self._files.open(self._open)
                with self.engine.begin() as connection:
                    if not migrating.is_current(connection):
                        self.begin_write(connection)
                        migrating.upgrade(connection)
                stack.pop_all()
        except (OSError, sqlite3.Error, sa.exc.DBAPIError) as error:
            raise StartupError(f"Cannot open the database {path}: {getattr(error, 'orig', error)}") from None

    def connect(self) -> sa.Connection:
        if self._files.were_replaced():
            raise StoreUnavailable.because(f"{self._path} was deleted or replaced. Restart this process")
        return self.engine.connect()

    def begin_read(self, connection: sa.Connection) -> Begun:
        connection.exec_driver_sql("BEGIN")
        return Begun()

    def begin_write(self, connection: sa.Connection) -> Begun:
        connection.exec_driver_sql("BEGIN IMMEDIATE")
        # A restore through SQLite's backup interface raises this number.
        return Begun(incarnation=str(connection.exec_driver_sql("PRAGMA schema_version").scalar_one()))

    def is_outage(self, error: sa.exc.DBAPIError) -> bool:
        return super().is_outage(error) or getattr(error.orig, "sqlite_errorcode", 0) & 0xFF in _DAMAGE

    def _open(self) -> None:
        _refuse_unknown_schema(self._path)
        _switch_to_wal(self._path)
        self.detached_routers = _routers_if_unused(self._path)
        # While it is open, SQLite keeps its three files in place, and others see that the database is in use.
        anchor = sqlite3.connect(self._path, timeout=_BUSY_TIMEOUT_SECS, check_same_thread=False)
        self._kept.callback(anchor.close)
        # The lock goes first, since closing the last connection deletes the write-ahead log.
        self._kept.callback(self._files.close)
        anchor.execute("SELECT count(*) FROM sqlite_master").fetchall()


def _routers_if_unused(path: Path) -> frozenset[str]:
    """With a write-ahead log, the exclusive lock is given only if no other connection is open."""
    with closing(sqlite3.connect(path, timeout=0, isolation_level=None)) as connection:
        try:
            connection.execute("PRAGMA locking_mode = EXCLUSIVE")
            connection.execute("BEGIN EXCLUSIVE")
            return frozenset(router_id for (router_id,) in connection.execute("SELECT id FROM routers"))
        except sqlite3.OperationalError:  # in use, or new
            return frozenset()


def _refuse_unknown_schema(path: Path) -> None:
    # Read-only: closing an ordinary connection would fold the write-ahead log into the file.
    uri = f"{path.resolve().as_uri()}?mode=ro"
    engine = sa.create_engine("sqlite://", creator=lambda: sqlite3.connect(uri, uri=True), poolclass=sa.NullPool)
    with engine.connect() as connection:
        migrating.refuse_unknown_schema(connection, str(path))


def _switch_to_wal(path: Path) -> None:
    # SQLite does not wait for this lock, which another starting process may hold.
    deadline = time.monotonic() + _BUSY_TIMEOUT_SECS
    with closing(sqlite3.connect(path)) as connection:
        while True:
            try:
                connection.execute("PRAGMA journal_mode = WAL")
                return
            except sqlite3.OperationalError as error:
                if error.sqlite_errorcode != sqlite3.SQLITE_BUSY or time.monotonic() > deadline:
                    raise
                time.sleep(0.01)


def _configure(connection: sqlite3.Connection, _record: Any) -> None:
    connection.isolation_level = None  # transactions are begun by hand, to choose their lock
    connection.execute(f"PRAGMA busy_timeout = {_BUSY_TIMEOUT_SECS * 1000}")
    connection.execute("PRAGMA synchronous = FULL")
    connection.execute("PRAGMA foreign_keys = ON")
    connection.execute("PRAGMA temp_store = MEMORY")  # where savepoints keep their journal
