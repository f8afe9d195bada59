"""Telling from an engine's load reports why requests wait in it: for a slot, or for their prompt's turn."""

import math

from corral.domain.engine_reports import RankLoad

_STEADY_REPORTS, _FULL_KV_USAGE = 3, 0.9


def is_full(load: RankLoad) -> bool:
    return 0 < load.max_running_requests <= load.num_running_reqs or load.token_usage >= _FULL_KV_USAGE


class SlotDetector:
    """With a fixed number of slots, the number that run stays the same as requests come and go."""

    def __init__(self) -> None:
        self._running = self._reports = self._ended_before = 0

    def observe(self, running: int, waiting: int, ended: int, min_ended: int) -> bool:
        """`ended` counts all requests so far. `min_ended` of them must have ended while the number was steady."""
        if not waiting or abs(running - self._running) > self._running // 20:
            self._running, self._reports, self._ended_before = running if waiting else 0, 1, ended
            return False
        self._reports += 1
        return self._reports > _STEADY_REPORTS and ended - self._ended_before >= min_ended


class SerialPrefillDetector:
    """If more run now than ran while others waited, those were waiting for their prompts to be computed."""

    def __init__(self) -> None:
        self._fewest_running = math.inf

    def observe(self, running: int, waiting: int) -> bool:
        had_room = running > self._fewest_running * 1.05
        fewest = math.inf if had_room else self._fewest_running
        self._fewest_running = min(fewest, running if waiting else math.inf)
        return had_room
