"""Following the requests that wait for output: cutting those past a timeout, and reporting workers that are silent."""

import time
from collections import Counter
from typing import Literal

from corral.dispatch.attempt import Attempt
from corral.dispatch.leg import JUST_NOW, STALL_SECS, Leg
from corral.dispatch.router import Router
from corral.domain.engine_errors import FirstTokenTimeout, TransportError
from corral.domain.workers import LongRequest, Stall
from corral.routing.target import Target

# A worker that fails its health checks and still streams is only slow.
_SILENT_AND_DOWN_SECS = 3
# The slowest speeds, in tokens a second, that a sound worker is taken to have.
_SLOWEST_PREFILL, _SLOWEST_DECODE = 100, 10
# A long prompt is slower for each token than those that were timed.
_PREFILL_MARGIN = 16
# If a second worker is silent on the same request, the first may only have been writing a long answer.
_UNSTATED_TOKENS = 8192
_MANY_REQUESTS, _LONG_SILENCE_SECS = 3, 60


class StallWatch:
    def __init__(self, router: Router, idle_timeout_secs: float) -> None:
        self._router = router
        self._idle_timeout_secs = idle_timeout_secs
        self._marked: list[Target] = []

    async def look(self) -> None:
        now = time.monotonic()
        #: For each worker, the leg that has waited longest.
        oldest: dict[Target, tuple[float, Attempt, Leg]] = {}
        paused_streams: Counter[Target] = Counter()
        for attempt, leg in self._router.open_legs():
            if leg.waiting_since == JUST_NOW:
                leg.waiting_since = now
                leg.target.record_progress(now)
            is_waiting_to_begin = leg.is_sent and not leg.reservation.is_answered
            since = leg.reservation.reserved_at if is_waiting_to_begin else leg.waiting_since
            if is_waiting_to_begin:
                self._limit_first_token(attempt, leg, now - since)
            else:
                self._limit_silence(attempt, leg, now - since)
                if now - since > STALL_SECS:
                    paused_streams[leg.target] += 1
            if since <= (oldest[leg.target][0] if leg.target in oldest else now):
                oldest[leg.target] = since, attempt, leg
        self._router.table.find_outliers()
        for target in self._marked:
            target.is_stalled, target.long_request, target.stall = False, None, None
        self._marked = list(oldest)
        for target, (since, attempt, leg) in oldest.items():
            silent_secs = now - max(since, target.answered_at)
            target.is_stalled = silent_secs > min(STALL_SECS, self._first_token_timeout(leg) or STALL_SECS)
            # An operator's bound on the first token holds however long the request is.
            if not self._first_token_timeout(leg) and (phase := _explain_silence(attempt, leg, silent_secs)):
                target.long_request = LongRequest(phase, round(time.time() - (now - leg.reservation.reserved_at)))
            if _seems_hung(target, silent_secs):
                target.stall = Stall(target.in_flight, round(time.time() - silent_secs))
            elif paused_streams[target] >= _MANY_REQUESTS:  # new requests may still get their first tokens
                target.stall = Stall(paused_streams[target], round(time.time() - (now - since)))

    def _first_token_timeout(self, leg: Leg) -> float | None:
        return self._router.check_policy.first_token_timeout(self._router.snapshot.settings_of(leg.model.id))

    def _limit_first_token(self, attempt: Attempt, leg: Leg, waited_secs: float) -> None:
        if (limit := self._first_token_timeout(leg)) is None or waited_secs <= limit:
            return
        # An HTTP worker's whole answer shows no first token. There a check tells a long answer from a hung engine.
        is_checked = self._router.check_policy.has_checks(self._router.snapshot.settings_of(leg.model.id))
        if attempt.shows_tokens or not is_checked:
            is_prefilling = attempt.prefill is not None and not attempt.prefill.reservation.is_answered
            attempt.cut(attempt.prefill if is_prefilling else leg, FirstTokenTimeout(limit))

    def _limit_silence(self, attempt: Attempt, leg: Leg, silent_secs: float) -> None:
        worker, limit = leg.target.worker, self._idle_timeout_secs
        if worker.health_error or worker.is_hung:
            limit = min(limit, _SILENT_AND_DOWN_SECS)
        if silent_secs > limit:
            attempt.cut(leg, TransportError(f"it sent nothing more for {limit:g} s", code="stream_stalled"))


def _seems_hung(target: Target, silent_secs: float) -> bool:
    """Any one sign is normal for a long answer that is not streamed, so it takes two."""
    signs = (target.in_flight >= _MANY_REQUESTS, target.long_request is None, silent_secs > _LONG_SILENCE_SECS)
    return target.is_stalled and sum(signs) >= 2


def _explain_silence(attempt: Attempt, leg: Leg, silent_secs: float) -> Literal["prompt", "answer"] | None:
    """Whether a slow but sound worker could still be at work on this request."""
    if leg.reservation.is_answered:
        return None
    timed_rate = attempt.selection.first.rank.load.timed_rate
    prompt_secs = attempt.route.prompt.tokens / (timed_rate / _PREFILL_MARGIN if timed_rate else _SLOWEST_PREFILL)
    if silent_secs < prompt_secs:
        return "prompt"
    if attempt.shows_tokens:
        return None
    tokens = attempt.route.max_tokens or (_UNSTATED_TOKENS if attempt.route.has_left_hung_worker else 0)
    answer_secs = tokens / _SLOWEST_DECODE or 2 * leg.target.longest_wait_secs
    return "answer" if silent_secs < prompt_secs + answer_secs else None
