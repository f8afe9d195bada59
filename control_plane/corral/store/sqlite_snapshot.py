"""A private copy of a SQLite database that no process is using."""

import sqlite3
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path

import sqlalchemy as sa

from corral.domain.errors import StartupError
from corral.store import migrating


@contextmanager
def snapshot_of(path: Path) -> Iterator[Path]:
    """The copy may be migrated and changed. Until the block ends, no process can start on the original."""
    if not path.is_file():
        raise StartupError(f"There is no database at {path}. Name one with --data-dir or --from")
    with ExitStack() as stack:
        try:
            original = stack.enter_context(closing(sqlite3.connect(path, timeout=0, isolation_level=None)))
            _lock(original, path)
            _require_known_schema(original, path)
        except (sqlite3.Error, sa.exc.DBAPIError) as error:
            raise StartupError(f"Cannot open the database {path}: {getattr(error, 'orig', error)}") from None
        try:
            copy = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="corral-"))) / path.name
            with closing(sqlite3.connect(copy)) as target:
                original.backup(target)
        except (OSError, sqlite3.Error) as error:
            raise StartupError(f"Cannot make a working copy of {path} in TMPDIR: {error}") from None
        yield copy


def _lock(connection: sqlite3.Connection, path: Path) -> None:
    """In this mode the lock outlasts the transaction. It is given only if no other connection is open."""
    try:
        connection.execute("PRAGMA locking_mode = EXCLUSIVE")
        connection.execute("BEGIN EXCLUSIVE")
        connection.execute("ROLLBACK")
    except sqlite3.OperationalError as error:
        if error.sqlite_errorcode & 0xFF != sqlite3.SQLITE_BUSY:
            raise
        message = f"{path} is in use, and the copy would miss later changes. Stop every process on it first"
        raise StartupError(message) from None


def _require_known_schema(original: sqlite3.Connection, path: Path) -> None:
    with sa.create_engine("sqlite://", creator=lambda: original, poolclass=sa.StaticPool).connect() as connection:
        if not sa.inspect(connection).get_table_names():
            raise StartupError(f"{path} is empty, so there is nothing to copy")
        migrating.refuse_unknown_schema(connection, str(path))
