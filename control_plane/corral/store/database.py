"""Transactions. Each is a plain function, run whole on a thread.

So a transaction cannot await a network call while it holds the lock, and cancelling its caller cannot
leave it half done. Writers run one at a time, which is what makes read-then-write safe in this package.
"""

import asyncio
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Concatenate, ParamSpec, TypeVar

import sqlalchemy as sa

from corral.domain.errors import Unavailable
from corral.store.sealing import Sealer
from corral.store.tables import registry

P = ParamSpec("P")
T = TypeVar("T")

_BUMP_REVISION = registry.update().values(revision=registry.c.revision + 1).returning(registry.c.revision)


@dataclass
class Changes:
    """What a committed transaction has to announce."""

    revision: int | None = None
    #: Job id to the time at which it can run.
    due_jobs: dict[str, float] = field(default_factory=dict)
    has_events: bool = False


class Transaction:
    def __init__(self, connection: sa.Connection, sealer: Sealer) -> None:
        self._connection = connection
        self.sealer = sealer
        self.now = time.time()
        self.changes = Changes()

    def execute(self, statement: sa.Executable, parameters: Any = None) -> sa.CursorResult[*tuple[Any, ...]]:
        return self._connection.execute(statement, parameters)

    def bump_revision(self) -> int:
        """The number of the snapshot that this transaction makes."""
        if self.changes.revision is None:
            self.changes.revision = int(self.execute(_BUMP_REVISION).scalar_one())
        return self.changes.revision


class Database:
    def __init__(self, engine: sa.Engine, sealer: Sealer) -> None:
        self._engine = engine
        self._sealer = sealer
        self._writer = ThreadPoolExecutor(1, "sql-writer")
        self._readers = ThreadPoolExecutor(2, "sql-reader")
        self._listeners: list[Callable[[Changes], None]] = []

    def on_commit(self, listener: Callable[[Changes], None]) -> None:
        self._listeners.append(listener)

    async def read(
        self, work: Callable[Concatenate[Transaction, P], T], *args: P.args, **kwargs: P.kwargs
    ) -> T:
        run = partial(self._transact, "BEGIN", lambda tx: work(tx, *args, **kwargs))
        result: T = (await asyncio.get_running_loop().run_in_executor(self._readers, run))[0]
        return result

    async def write(
        self, work: Callable[Concatenate[Transaction, P], T], *args: P.args, **kwargs: P.kwargs
    ) -> T:
        loop = asyncio.get_running_loop()

        def run() -> T:
            result, changes = self._transact("BEGIN IMMEDIATE", lambda tx: work(tx, *args, **kwargs))
            # From the thread, so that listeners hear of it even if the caller was cancelled.
            if changes != Changes():
                loop.call_soon_threadsafe(self._announce, changes)
            return result

        return await loop.run_in_executor(self._writer, run)

    def close(self) -> None:
        self._writer.shutdown()
        self._readers.shutdown()
        self._engine.dispose()

    def _transact(self, begin: str, work: Callable[[Transaction], T]) -> tuple[T, Changes]:
        try:
            with self._engine.begin() as connection:
                connection.exec_driver_sql(begin)
                tx = Transaction(connection, self._sealer)
                return work(tx), tx.changes
        except sa.exc.OperationalError as error:
            raise StoreUnavailable(f"The database is unavailable: {error.orig}") from error

    def _announce(self, changes: Changes) -> None:
        for listener in self._listeners:
            listener(changes)


class StoreUnavailable(Unavailable):
    code = "database_unavailable"
