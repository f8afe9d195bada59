"""One model's waiting requests."""

import asyncio
import math
import time
from dataclasses import dataclass

from corral.domain.keys import PRIORITY_CLASSES
from corral.routing.fair_queue import Entry, FairQueue
from corral.routing.request import RouteRequest

# For this long after an interactive request, others leave free as many slots as such requests have used at once.
_HEADROOM_SECS = 30.0


@dataclass(eq=False, slots=True)
class Waiter:
    queue: "ModelQueue"
    route: RouteRequest
    size: int
    turn: asyncio.Future[None]


Place = Entry[Waiter]


class ModelQueue(FairQueue[Waiter]):
    def __init__(self, group: str = "") -> None:
        super().__init__()
        #: The first by name of the models that share workers with it.
        self.group = group
        self.interactive_running = self.interactive_peak = 0
        self.peak_at = -math.inf

    @property
    def headroom(self) -> int:
        """The slots to leave free for interactive requests."""
        is_recent = time.monotonic() - self.peak_at <= _HEADROOM_SECS
        return max(self.interactive_peak - self.interactive_running, 0) if is_recent else 0

    def count_interactive(self, change: int) -> None:
        self.interactive_running += change
        if self.interactive_running >= self.interactive_peak or time.monotonic() - self.peak_at > _HEADROOM_SECS:
            self.interactive_peak, self.peak_at = max(self.interactive_running, 1), time.monotonic()


def rank_of(place: Place) -> int:
    return PRIORITY_CLASSES.index(place.caller.priority)
