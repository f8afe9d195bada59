"""When one worker's checks are due."""

import asyncio
import math
import random
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field

from corral.domain.check_policy import ModelCheck
from corral.domain.workers import Suspicion, Worker

_FIRST_PAUSE_SECS, _LONGEST_PAUSE_SECS = 2.0, 120.0
# Between checks on suspicion. The gap doubles each time that the worker passes.
_FIRST_GAP_SECS, _LONGEST_GAP_SECS = 15.0, 900.0
# After this long with no trouble, pauses and gaps start again from their shortest.
_FORGIVEN_SECS = 1800.0


@dataclass
class Schedule:
    """One worker's. Times are monotonic."""

    worker: Worker
    checks: list[ModelCheck]
    #: By model and check name.
    due: dict[tuple[str, str], float] = field(default_factory=dict)
    wake_up: asyncio.Event = field(default_factory=asyncio.Event)
    #: Set while a router finds it silent. That is checked apart, so that no long check delays it.
    stalled: asyncio.Event = field(default_factory=asyncio.Event)
    #: The checks that compare, and last found no peer.
    lacking_peers: set[tuple[str, str]] = field(default_factory=set)
    suspicion: Suspicion | None = None
    suspected_at: float = -math.inf
    false_alarms: int = 0
    #: Its quarantines and failed tries at a release, and when it last failed.
    strikes: int = 0
    failed_at: float = -math.inf
    is_in_quarantine_pause: bool = False
    #: The routers' progress count when the built-in check was last due.
    progress: int = 0

    def check_soon(self, checks: Sequence[ModelCheck], within_secs: float) -> None:
        for asked in checks:
            self.due[asked.key] = time.monotonic() + min(within_secs, asked.check.every_secs) * random.random()
        self.wake_up.set()

    def suspect(self, suspicion: Suspicion) -> None:
        if suspicion == "stalled":
            self.stalled.set()
            return
        quiet_secs = time.monotonic() - self.suspected_at
        if quiet_secs > _FORGIVEN_SECS:
            self.false_alarms = 0
        doublings = max(self.false_alarms - 1, 0)
        if quiet_secs > min(_FIRST_GAP_SECS * 2 ** min(doublings, 10), _LONGEST_GAP_SECS):
            self.suspicion = suspicion
            self.wake_up.set()

    def forget_suspicion(self) -> None:
        self.suspicion, self.suspected_at = None, -math.inf

    def next_pause(self) -> float:
        """Before a try at releasing it."""
        if time.monotonic() - self.failed_at > _FORGIVEN_SECS:
            self.strikes = 0
        first_secs = min([_FIRST_PAUSE_SECS, *(asked.check.every_secs for asked in self.checks)])
        self.strikes, self.failed_at = self.strikes + 1, time.monotonic()
        return min(first_secs * 2.0 ** min(self.strikes - 1, 20), _LONGEST_PAUSE_SECS)

    async def sleep(self, secs: float | None) -> None:
        """Or less, if it is woken."""
        with suppress(TimeoutError):
            async with asyncio.timeout(secs):
                await self.wake_up.wait()
        self.wake_up.clear()
