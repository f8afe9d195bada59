"""Moving a control plane's data from SQLite to PostgreSQL."""

import asyncio
from contextlib import ExitStack, closing
from pathlib import Path
from typing import NamedTuple

from corral.fleet import processes
from corral.store import processes as records
from corral.store import routers, sealed_values
from corral.store.backends import postgres_at
from corral.store.copying import copy_tables
from corral.store.database import Database, Transaction
from corral.store.sealing import Sealer
from corral.store.sqlite import Sqlite
from corral.store.sqlite_snapshot import snapshot_of


class Copied(NamedTuple):
    #: The target's name, with no password.
    target: str
    #: By table.
    rows: dict[str, int]
    #: By kind, the sealed values that the given keys do not open. They are copied like the others.
    unreadable: dict[str, int]


def copy_database(source: Path, target_url: str, sealer: Sealer) -> Copied:
    """The source keeps its schema and its rows, so that the version that wrote it can still run on it."""
    with ExitStack() as stack:
        target = postgres_at(target_url)
        stack.callback(target.engine.dispose)
        path = stack.enter_context(snapshot_of(source))
        unreadable = asyncio.run(_prepare(path, sealer))
        working_copy = Sqlite(path)
        stack.callback(working_copy.engine.dispose)
        with working_copy.connect() as connection:
            return Copied(target.name, copy_tables(connection, target), unreadable)


async def _prepare(path: Path, sealer: Sealer) -> dict[str, int]:
    with closing(Database(Sqlite(path), sealer)) as database:  # which migrates it
        await database.write(_retire_processes)
        return (await database.read(sealed_values.count)).unreadable


def _retire_processes(tx: Transaction) -> None:
    # No process has the source open. On PostgreSQL that could not be proven, and a crashed router would block drains.
    for process_id in records.every(tx).keys() | routers.silent_secs(tx).keys():
        processes.retire_detached(tx, process_id)
