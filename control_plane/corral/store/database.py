"""Transactions. Each is a plain function, run whole on a thread.

So a transaction cannot await a network call while it holds the lock, and cancelling its caller cannot
leave it half done. Writers run one at a time, which is what makes read-then-write safe in this package.
"""

import asyncio
import time
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, Concatenate, ParamSpec, TypeVar

import sqlalchemy as sa

from corral.domain.errors import Unavailable
from corral.store.sealing import Sealer
from corral.store.tables import registry

P = ParamSpec("P")
T = TypeVar("T")

_OUTAGES = (sa.exc.OperationalError, sa.exc.InterfaceError, sa.exc.InternalError)
_MOST_WRITES_PER_COMMIT = 64
_BUMP_REVISION = registry.update().values(revision=registry.c.revision + 1).returning(registry.c.revision)


class Backend(ABC):
    """What differs between databases. Beginning returns how far the database's clock is ahead of this machine's."""

    engine: sa.Engine

    @abstractmethod
    def begin_read(self, connection: sa.Connection) -> float:
        """Begin a transaction that sees one state throughout."""

    @abstractmethod
    def begin_write(self, connection: sa.Connection) -> float:
        """Begin a transaction that has the database's one write lock."""

    @staticmethod
    def explain(error: sa.exc.DBAPIError) -> str:
        return str(error.orig).strip().partition("\n")[0]


@dataclass
class Changes:
    """What a committed transaction has to announce."""

    revision: int | None = None
    #: Job id to the seconds until it can run.
    due_jobs: dict[str, float] = field(default_factory=dict)
    #: Each one's message, and its other fields.
    events: list[tuple[str, dict[str, str | None]]] = field(default_factory=list)


class Transaction:
    def __init__(self, connection: sa.Connection, sealer: Sealer, clock_offset: float) -> None:
        self._connection = connection
        self.sealer = sealer
        #: By the database's clock, so that leases hold between machines whose clocks differ.
        self.now = time.time() + clock_offset
        self.changes = Changes()

    def execute(self, statement: sa.Executable, parameters: Any = None) -> sa.CursorResult[*tuple[Any, ...]]:
        return self._connection.execute(statement, parameters)

    def bump_revision(self) -> int:
        """The number of the snapshot that this transaction makes."""
        if self.changes.revision is None:
            self.changes.revision = int(self.execute(_BUMP_REVISION).scalar_one())
        return self.changes.revision


class StoreUnavailable(Unavailable):
    code = "database_unavailable"


@dataclass
class _Write:
    work: Callable[[Transaction], Any]
    reply: asyncio.Future[Any]
    result: Any = None
    error: Exception | None = None
    changes: Changes = field(default_factory=Changes)


class Database:
    def __init__(self, backend: Backend, sealer: Sealer) -> None:
        self._backend = backend
        self._sealer = sealer
        self._loop = asyncio.get_running_loop()
        self._writer = ThreadPoolExecutor(1, "sql-writer")
        self._readers = ThreadPoolExecutor(2, "sql-reader")
        self._queued: deque[_Write] = deque()
        self._listeners: list[Callable[[Changes], None]] = []

    def on_commit(self, listener: Callable[[Changes], None]) -> None:
        self._listeners.append(listener)

    async def read(self, work: Callable[Concatenate[Transaction, P], T], *args: P.args, **kwargs: P.kwargs) -> T:
        def run() -> T:
            with self._connect() as connection:
                return work(
                    Transaction(connection, self._sealer, self._backend.begin_read(connection)), *args, **kwargs
                )

        return await self._loop.run_in_executor(self._readers, run)

    async def write(self, work: Callable[Concatenate[Transaction, P], T], *args: P.args, **kwargs: P.kwargs) -> T:
        """Returns once the work is on disk. It commits, and is announced, even if the caller is cancelled."""
        reply: asyncio.Future[T] = self._loop.create_future()
        self._queued.append(_Write(lambda tx: work(tx, *args, **kwargs), reply))
        self._writer.submit(self._commit_queued)
        return await reply

    def close(self) -> None:
        self._writer.shutdown()
        self._readers.shutdown()
        self._backend.engine.dispose()

    def _commit_queued(self) -> None:
        """Writes that queued up share one commit, since flushing to disk is most of their cost."""
        batch = [self._queued.popleft() for _ in range(min(len(self._queued), _MOST_WRITES_PER_COMMIT))]
        if not batch:
            return
        try:
            with self._connect() as connection:
                clock_offset = self._backend.begin_write(connection)
                for write in batch:
                    self._apply(connection, write, clock_offset)
        except Exception as error:
            for write in batch:
                write.error = error
        self._loop.call_soon_threadsafe(self._announce, batch)

    def _apply(self, connection: sa.Connection, write: _Write, clock_offset: float) -> None:
        # The commit releases every savepoint, and a rollback goes to the latest of this name.
        connection.exec_driver_sql("SAVEPOINT work")
        tx = Transaction(connection, self._sealer, clock_offset)
        try:
            write.result, write.changes = write.work(tx), tx.changes
        except _OUTAGES:
            raise  # the database may have rolled back the whole batch
        except Exception as error:
            connection.exec_driver_sql("ROLLBACK TO SAVEPOINT work")
            write.error = error

    @contextmanager
    def _connect(self) -> Iterator[sa.Connection]:
        try:
            with self._backend.engine.begin() as connection:
                yield connection
        except _OUTAGES as error:
            raise StoreUnavailable(f"The database is unavailable: {self._backend.explain(error)}") from error

    def _announce(self, batch: list[_Write]) -> None:
        for write in batch:
            if write.error is None:
                for listener in self._listeners:
                    listener(write.changes)
            if write.reply.cancelled():
                continue
            if write.error is None:
                write.reply.set_result(write.result)
            else:
                write.reply.set_exception(write.error)
