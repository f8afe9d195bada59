"""The queue in front of the database's threads. It bounds how long a caller waits for a database that is stuck."""

import asyncio
import logging
import math
import threading
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass, field
from queue import SimpleQueue
from typing import Any

from corral.domain.errors import Unavailable

log = logging.getLogger(__name__)

#: How long a call waits for its transaction to begin, while the database answers no statement.
TIMEOUT_SECS = 11.0
# The wait once an outage is known. It is short, so that the timeouts of one request's calls do not add up.
_OUTAGE_TIMEOUT_SECS = 2.0
# A stall this long counts as an outage even if no call was refused, since it has delayed routers' reports.
_STALL_SECS = 3.0
_CHECK_SECS = 0.1


class StoreUnavailable(Unavailable):
    code = "database_unavailable"

    @classmethod
    def because(cls, cause: str) -> "StoreUnavailable":
        return cls(f"The database is unavailable: {cause}")


@dataclass(eq=False)
class Call:
    work: Callable[[Any], Any]
    reply: asyncio.Future[Any]
    #: It is either cancelled or begun, never both, so a call that was refused never runs.
    turn: Future[None] = field(default_factory=Future)
    queued_at: float = field(default_factory=time.monotonic)
    result: Any = None
    error: Exception | None = None
    #: Runs on the event loop after a success, even if the caller has left.
    on_success: Callable[[], None] | None = None

    def begin(self) -> bool:
        return self.turn.set_running_or_notify_cancel()


class CallQueue:
    """Each call wakes a thread, which runs `on_call`. They are daemons, so a stuck one cannot keep the process."""

    def __init__(self, name: str, on_call: Callable[[], None], *, threads: int) -> None:
        self._name, self._on_call = name, on_call
        self._loop = asyncio.get_running_loop()
        self._queued: deque[Call] = deque()
        self._wake_ups: SimpleQueue[bool] = SimpleQueue()
        self._unanswered: set[Call] = set()
        self._timer: asyncio.TimerHandle | None = None
        self._progress_at = self._failed_at = self._recovered_at = -math.inf
        self._shutdown_timeout_secs: float | None = None
        #: Why the last transaction failed, until one succeeds.
        self.outage: str | None = None
        self._threads = [threading.Thread(target=self._serve, name=f"sql-{name}", daemon=True) for _ in range(threads)]
        for thread in self._threads:
            thread.start()

    @property
    def secs_since_outage(self) -> float:
        return 0 if self.outage else time.monotonic() - self._recovered_at

    def submit(self, work: Callable[[Any], Any]) -> Call:
        call = Call(work, self._loop.create_future())
        self._unanswered.add(call)
        self._queued.append(call)
        self._wake_ups.put(True)
        self._timer = self._timer or self._loop.call_later(_CHECK_SECS, self._refuse_overdue)
        return call

    def record_progress(self) -> None:
        self._progress_at = time.monotonic()

    def shorten_timeouts(self, secs: float) -> None:
        self._shutdown_timeout_secs = secs

    def close(self) -> None:
        """Let the threads finish what is queued, unless they are stuck."""
        for _ in self._threads:
            self._wake_ups.put(False)
        deadline = time.monotonic() + (_CHECK_SECS if self.outage else self._shutdown_timeout_secs or TIMEOUT_SECS)
        for thread in self._threads:
            thread.join(max(0, deadline - time.monotonic()))

    def run_batch(self, run: Callable[[list[Call]], None], size: int) -> None:
        """On one of the threads: run the next calls, if any are left, and have them answered."""
        if not (batch := self._take_batch(size)):
            return
        failure = None
        try:
            run(batch)
        except Exception as error:
            failure = error
            for call in batch:
                call.error = error
        if isinstance(failure, StoreUnavailable):
            self._failed_at = time.monotonic()
        with suppress(RuntimeError):  # the loop has closed
            self._loop.call_soon_threadsafe(self._answer, batch, failure)

    def _serve(self) -> None:
        while self._wake_ups.get():
            self._on_call()

    def _take_batch(self, size: int) -> list[Call]:
        batch: list[Call] = []
        with suppress(IndexError):
            while len(batch) < size:
                batch.append(self._queued.popleft())
        # A call that was queued behind a failed one must not begin a long wait of its own.
        for call in batch:
            if call.queued_at + _OUTAGE_TIMEOUT_SECS < self._failed_at:
                call.turn.cancel()
        return [call for call in batch if not call.turn.cancelled()]

    def _answer(self, batch: list[Call], failure: Exception | None) -> None:
        self._set_outage(failure.message if isinstance(failure, StoreUnavailable) else None)
        for call in batch:
            if call.turn.cancelled():
                continue
            self._unanswered.discard(call)
            if call.error is None and call.on_success:
                call.on_success()
            if call.reply.done():
                continue
            if call.error is None:
                call.reply.set_result(call.result)
            else:
                call.reply.set_exception(call.error)

    def _refuse_overdue(self) -> None:
        now, is_stopping = time.monotonic(), self._shutdown_timeout_secs is not None
        if self.outage:
            timeout = _CHECK_SECS if is_stopping else _OUTAGE_TIMEOUT_SECS
        else:
            timeout = self._shutdown_timeout_secs or TIMEOUT_SECS
        silence = StoreUnavailable.because(f"it is locked, or gave no answer in {timeout:.2g} s").message
        for call in list(self._unanswered):
            waited = now - max(call.queued_at, self._progress_at)
            if waited > _STALL_SECS:
                self._recovered_at = now
            # A transaction that has begun is bounded by its connection, and only a shutdown does not wait for that.
            if waited > timeout and (call.turn.cancel() or is_stopping):
                self._set_outage(self.outage or silence)
            elif not call.turn.cancelled():
                continue
            self._unanswered.remove(call)
            if not call.reply.done():
                call.reply.set_exception(StoreUnavailable(self.outage or silence))
        self._timer = self._loop.call_later(_CHECK_SECS, self._refuse_overdue) if self._unanswered else None

    def _set_outage(self, outage: str | None) -> None:
        # A failure at start-up is reported by whoever started the process.
        if outage and not self.outage and self._progress_at > -math.inf:
            log.warning("Database %s fail. %s", self._name, outage)
        elif self.outage and not outage:
            log.warning("Database %s work again", self._name)
            self._recovered_at = time.monotonic()
        self.outage = outage
