"""Opening a SQLite file and bringing its schema up to date."""

import sqlite3
import time
from contextlib import closing
from pathlib import Path
from typing import Any

import sqlalchemy as sa
from alembic import command
from alembic.config import Config
from alembic.script import ScriptDirectory

from corral.domain.errors import StartupError

_BUSY_TIMEOUT_SECS = 10


def open_sqlite(path: Path) -> sa.Engine:
    try:
        if path.exists():
            _refuse_unknown_schema(path)
        else:
            path.touch(mode=0o600)
        _switch_to_wal(path)
        engine = sa.create_engine(sa.URL.create("sqlite", database=str(path)), hide_parameters=True)
        sa.event.listen(engine, "connect", _configure)
        with engine.begin() as connection:
            # Under the write lock, so processes that start together migrate once, and all or nothing.
            connection.exec_driver_sql("BEGIN IMMEDIATE")
            command.upgrade(alembic_config(connection), "head")
    except (OSError, sqlite3.Error, sa.exc.DBAPIError) as error:
        raise StartupError(f"Cannot open the database {path}: {getattr(error, 'orig', error)}") from None
    return engine


def alembic_config(connection: sa.Connection | None = None) -> Config:
    package = Path(__file__).parents[1]
    # A wheel carries the migrations inside the package; a checkout has them at its root.
    folder = package / "migrations" if (package / "migrations").is_dir() else package.parents[1] / "migrations"
    config = Config(attributes={"connection": connection})
    config.set_main_option("script_location", str(folder).replace("%", "%%"))
    return config


def _refuse_unknown_schema(path: Path) -> None:
    # Read-only: closing an ordinary connection would fold the write-ahead log into the file.
    with closing(sqlite3.connect(f"{path.resolve().as_uri()}?mode=ro", uri=True)) as connection:
        tables = {name for (name,) in connection.execute("SELECT name FROM sqlite_master WHERE type = 'table'")}
        if not tables:
            return
        if "alembic_version" not in tables:
            raise StartupError(f"{path} is not a Corral database, and was left untouched")
        versions = [version for (version,) in connection.execute("SELECT version_num FROM alembic_version")]
    scripts = ScriptDirectory.from_config(alembic_config())
    if unknown := set(versions) - {script.revision for script in scripts.walk_revisions()}:
        raise StartupError(
            f"{path} was written by a newer version of Corral (schema {min(unknown)}; this one knows up to "
            f"{scripts.get_current_head()}) and was left untouched. Upgrade Corral, or use another --data-dir"
        )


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
