"""SQLite, for a control plane on one machine."""

import sqlite3
import time
from contextlib import closing
from pathlib import Path
from typing import Any

import sqlalchemy as sa

from corral.domain.errors import StartupError
from corral.store import migrating
from corral.store.database import Backend

_BUSY_TIMEOUT_SECS = 10


class Sqlite(Backend):
    def __init__(self, path: Path) -> None:
        self.engine = sa.create_engine(sa.URL.create("sqlite", database=str(path)), hide_parameters=True)
        sa.event.listen(self.engine, "connect", _configure)
        try:
            if path.exists():
                _refuse_unknown_schema(path)
            else:
                path.touch(mode=0o600)
            _switch_to_wal(path)
            with self.engine.begin() as connection:
                self.begin_write(connection)
                migrating.upgrade(connection)
        except (OSError, sqlite3.Error, sa.exc.DBAPIError) as error:
            raise StartupError(f"Cannot open the database {path}: {getattr(error, 'orig', error)}") from None

    def begin_read(self, connection: sa.Connection) -> float:
        connection.exec_driver_sql("BEGIN")
        return 0

    def begin_write(self, connection: sa.Connection) -> float:
        connection.exec_driver_sql("BEGIN IMMEDIATE")
        return 0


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
