"""What makes one serving process act with its siblings as one server."""

import asyncio
import socket
import time
from collections.abc import Callable, Sequence
from contextlib import suppress

from corral.app.processes.channel import Channel, ChannelClosed
from corral.app.processes.counters import Column, Counters, SharedSlots
from corral.app.settings import Settings
from corral.domain.errors import Unavailable
from corral.fleet.feed import SnapshotFeed
from corral.store.calls import StoreUnavailable
from corral.store.database import Changes
from corral.telemetry.metrics import Metric, Source
from corral.transport.sockets import wait_readable

# For a sibling that has fewer connections to take a new one.
_ACCEPT_DELAY_SECS = 0.002
_CATCH_UP_SECS, _CATCH_UP_POLL_SECS = 2.0, 0.002


class Member:
    def __init__(self, row: int, counters: Counters) -> None:
        self.row, self._counters = row, counters
        self.settings: asyncio.Future[Settings] = asyncio.get_running_loop().create_future()
        #: The first is set once, by the supervisor or by a signal. Only the supervisor can abort open requests.
        self.stopping, self.aborting = asyncio.Event(), asyncio.Event()
        self.open_requests: Callable[[], int] = lambda: 0
        self.channel = Channel(
            {
                "start": self.settings.set_result,
                "stop": self._stop,
                "abort": self.aborting.set,
                "nudge": self._nudge,
                "own_metrics": self._own_metrics,
            }
        )
        self._feed: SnapshotFeed | None = None
        self._sources: Sequence[Source] = ()
        #: By row, the revision at which a sibling did not catch up in time. It is not waited for again until it moves.
        self._stuck: dict[int, float] = {}

    def attach(self, feed: SnapshotFeed, sources: Sequence[Source]) -> None:
        self._feed, self._sources = feed, sources

    def set(self, column: Column, value: float) -> None:
        self._counters.set(self.row, column, value)

    async def heartbeat(self) -> None:
        self.set(Column.HEARTBEAT_AT, time.monotonic())

    def slots(self, column: Column, limit: int) -> SharedSlots:
        return SharedSlots(self._counters, self.row, column, limit)

    def announce(self, changes: Changes) -> None:
        if changes.revision is not None or changes.due_jobs:
            self.channel.tell("committed", changes.revision is not None, changes.due_jobs)

    async def server_metrics(self) -> list[Metric]:
        try:
            metrics: list[Metric] = await self.channel.ask("metrics")
        except ChannelClosed:
            raise Unavailable("The server is shutting down", code="shutting_down") from None
        return metrics

    async def await_siblings(self) -> None:
        """Until they all route by a snapshot as new as this process's, so that what it tells a client holds for all."""
        counters, deadline = self._counters, time.monotonic() + _CATCH_UP_SECS
        revision, has_asked = counters.get(self.row, Column.REVISION), False
        while True:
            at = {row: counters.get(row, Column.REVISION) for row in counters.others_serving(self.row)}
            if not (behind := {row: at[row] for row in at if at[row] < revision and at[row] != self._stuck.get(row)}):
                return
            if time.monotonic() > deadline:
                self._stuck |= behind
                return
            if not has_asked:
                self.channel.tell("catch_up")
                has_asked = True
            await asyncio.sleep(_CATCH_UP_POLL_SECS)

    async def accept(self, listener: socket.socket) -> socket.socket:
        """The kernel would give most connections to whichever process wakes first, and clients keep theirs."""
        while True:
            await wait_readable(listener)
            if not self._has_turn():
                await asyncio.sleep(_ACCEPT_DELAY_SECS)
            with suppress(BlockingIOError):
                client, _ = listener.accept()
                # The count is corrected once the connection has been made.
                self.set(Column.OPEN_CONNECTIONS, self._counters.get(self.row, Column.OPEN_CONNECTIONS) + 1)
                self.set(Column.ACCEPTED_AT, time.monotonic())
                return client

    def _has_turn(self) -> bool:
        """It has the fewest connections, or nearly. Of equals, the one that has gone longest without a new one."""
        open_counts, accepted_at = map(self._counters.column, (Column.OPEN_CONNECTIONS, Column.ACCEPTED_AT))
        own = open_counts[self.row], accepted_at[self.row]
        best = min(
            ((open_counts[row], accepted_at[row]) for row in self._counters.others_serving(self.row)), default=own
        )
        return own <= best or own[0] < best[0] + best[0] // 4

    def _stop(self) -> int:
        self.stopping.set()
        return self.open_requests()

    async def _nudge(self, is_awaited: bool) -> None:
        if self._feed and is_awaited:
            with suppress(StoreUnavailable):
                await self._feed.current()
        elif self._feed:
            self._feed.nudge()

    def _own_metrics(self) -> list[Metric]:
        from corral.telemetry.exposition import gather  # late, to keep start-up quick and small

        return gather(self._sources)
