"""Transactions. Each is a plain function, run whole on a thread.

So a transaction cannot await a network call while it holds the lock, and cancelling its caller cannot
leave it half done. Writers run one at a time, which is what makes read-then-write safe in this package.
"""

import secrets
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Set
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Concatenate, NamedTuple, ParamSpec, TypeVar, cast

import sqlalchemy as sa

from corral.store.calls import Call, CallQueue
from corral.store.calls import StoreUnavailable as StoreUnavailable
from corral.store.sealing import Sealer
from corral.store.tables import registry, revisions

P = ParamSpec("P")
T = TypeVar("T")

_OUTAGES = (sa.exc.OperationalError, sa.exc.InterfaceError, sa.exc.InternalError)
_MAX_WRITES_PER_COMMIT = 64
_BUMP_REVISION = registry.update().values(revision=registry.c.revision + 1).returning(registry.c.revision)
_RECORD_REVISION = revisions.insert()


class Begun(NamedTuple):
    #: How far the database's clock is ahead of this machine's.
    clock_offset: float = 0
    #: Changes whenever commits may have been lost: at a restore, a failover, or a restart of the server.
    incarnation: str = ""


class Backend(ABC):
    """What differs between databases."""

    engine: sa.Engine
    #: The routers that the database listed at a moment when no process had it open, if that can be told.
    detached_routers: Set[str] = frozenset()

    @abstractmethod
    def begin_read(self, connection: sa.Connection) -> Begun:
        """Begin a transaction that sees one state throughout."""

    @abstractmethod
    def begin_write(self, connection: sa.Connection) -> Begun:
        """Begin a transaction that has the database's one write lock."""

    def connect(self) -> sa.Connection:
        return self.engine.connect()

    def is_outage(self, error: sa.exc.DBAPIError) -> bool:
        return isinstance(error, _OUTAGES)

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
    def __init__(self, connection: sa.Connection, sealer: Sealer, begun: Begun, queue: CallQueue) -> None:
        self._connection = connection
        self._queue = queue
        self.sealer = sealer
        #: By the database's clock, so that leases hold between machines whose clocks differ.
        self.now = time.time() + begun.clock_offset
        self.incarnation = begun.incarnation
        #: Since this process last saw an outage. Other processes may still be reconnecting.
        self.secs_since_outage = queue.secs_since_outage
        self.changes = Changes()

    def execute(self, statement: sa.Executable, parameters: Any = None) -> sa.CursorResult[*tuple[Any, ...]]:
        result = self._connection.execute(statement, parameters)
        self._queue.record_progress()
        return result

    def bump_revision(self) -> int:
        """The number of the snapshot that this transaction makes."""
        if self.changes.revision is None:
            stamp = secrets.token_hex(8)
            self.changes.revision = int(self.execute(_BUMP_REVISION, {"stamp": stamp}).scalar_one())
            self.execute(_RECORD_REVISION, {"stamp": stamp, "revision": self.changes.revision})
        return self.changes.revision


class Database:
    def __init__(self, backend: Backend, sealer: Sealer) -> None:
        self._backend = backend
        self._sealer = sealer
        self._writes = CallQueue("writes", self._commit_queued, threads=1)
        self._reads = CallQueue("reads", self._query_queued, threads=2)
        self._listeners: list[Callable[[Changes], None]] = []

    @property
    def is_available(self) -> bool:
        return not (self._writes.outage or self._reads.outage)

    @property
    def sealer(self) -> Sealer:
        return self._sealer

    def on_commit(self, listener: Callable[[Changes], None]) -> None:
        self._listeners.append(listener)

    async def read(self, work: Callable[Concatenate[Transaction, P], T], *args: P.args, **kwargs: P.kwargs) -> T:
        call = self._reads.submit(lambda tx: work(tx, *args, **kwargs))
        try:
            return cast(T, await call.reply)
        finally:
            call.turn.cancel()

    async def write(self, work: Callable[Concatenate[Transaction, P], T], *args: P.args, **kwargs: P.kwargs) -> T:
        """Returns once the work is on disk. It commits, and is announced, even if the caller is cancelled."""
        return cast(T, await self._writes.submit(lambda tx: work(tx, *args, **kwargs)).reply)

    def shorten_timeouts(self, secs: float) -> None:
        """For a shutdown: give up on a database that is silent for that long, and then wait for it no more."""
        self._writes.shorten_timeouts(secs)
        self._reads.shorten_timeouts(secs)

    def close(self) -> None:
        self._writes.close()
        self._reads.close()
        self._backend.engine.dispose()

    def _query_queued(self) -> None:
        self._reads.run_batch(self._query, 1)

    def _commit_queued(self) -> None:
        """Writes that queued up share one commit, since flushing to disk is most of their cost."""
        self._writes.run_batch(self._commit, _MAX_WRITES_PER_COMMIT)

    def _query(self, batch: list[Call]) -> None:
        (call,) = batch
        with self._connect() as connection:
            begun = self._backend.begin_read(connection)
            if call.begin():
                call.result = call.work(Transaction(connection, self._sealer, begun, self._reads))

    def _commit(self, batch: list[Call]) -> None:
        with self._connect() as connection:
            begun = self._backend.begin_write(connection)
            for call in [call for call in batch if call.begin()]:
                self._apply(connection, call, begun)

    def _apply(self, connection: sa.Connection, call: Call, begun: Begun) -> None:
        # The commit releases every savepoint, and a rollback goes to the latest of this name.
        connection.exec_driver_sql("SAVEPOINT work")
        tx = Transaction(connection, self._sealer, begun, self._writes)
        try:
            call.result, call.on_success = call.work(tx), partial(self._announce, tx.changes)
        except Exception as error:
            if isinstance(error, sa.exc.DBAPIError) and self._backend.is_outage(error):
                raise  # the database may have rolled back the whole batch
            connection.exec_driver_sql("ROLLBACK TO SAVEPOINT work")
            call.error = error

    @contextmanager
    def _connect(self) -> Iterator[sa.Connection]:
        try:
            with self._backend.connect() as connection, connection.begin():
                yield connection
        except sa.exc.DBAPIError as error:
            if not self._backend.is_outage(error):
                raise
            raise StoreUnavailable.because(self._backend.explain(error)) from error

    def _announce(self, changes: Changes) -> None:
        for listener in self._listeners:
            listener(changes)
