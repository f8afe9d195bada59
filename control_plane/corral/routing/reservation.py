"""One request's claim on one rank. It counts as in flight until it is released, so a drain waits for it."""

import math
import time
from bisect import bisect_left, bisect_right

from corral.routing.load import Prefill
from corral.routing.prefixes import Match
from corral.routing.target import Rank

# With a shorter expected hit, a miss says too little about the engine's cache.
_MIN_EXPECTED_TOKENS = 256


class Reservation:
    __slots__ = (
        "_is_suspect",
        "_prefill",
        "_turn",
        "answered_at",
        "expected_hit",
        "in_flight",
        "is_answered",
        "is_released",
        "model",
        "rank",
        "reserved_at",
        "target",
    )

    def __init__(self, rank: Rank, model_id: str, is_suspect: bool) -> None:
        self.rank = rank
        self.target = target = rank.target
        self.model = next(model for model in target.worker.models if model.id == model_id)
        self.is_answered = self.is_released = False
        self.reserved_at = time.monotonic()
        #: The prefix that the rank should have cached, until the engine says how much it had.
        self.expected_hit: Match | None = None
        self._prefill: Prefill | None = None
        self._is_suspect = is_suspect
        rank.turn = self._turn = next(target.shared.turns)
        target.open_turns.append(self._turn)
        rank.load.in_flight += 1
        rank.load.sent_since += 1
        target.in_flight += 1
        target.unanswered += 1
        target.suspects += is_suspect
        target.shared.busy.add(target)
        #: The worker's requests from all routers when this one came, itself included.
        self.in_flight, self.answered_at = target.all_in_flight, self.reserved_at
        target.record_change()

    def queue_prompt(self, tokens: int, match: Match, *, is_visible: bool) -> None:
        load = self.rank.load
        # A prefix that is still being computed may be missed without having been evicted.
        self.expected_hit = match if match.tokens >= _MIN_EXPECTED_TOKENS and not load.is_prefilling else None
        self._prefill = load.begin_prefill(tokens - match.tokens, is_visible=is_visible, now=self.reserved_at)
        self.target.shared.changed_tokens += self._prefill.tokens
        if self._prefill.tokens and self.target.shared.peers:
            self.target.shared.on_change()
        self.target.work.secs += load.prefill_secs(self._prefill.tokens)
        if match.tokens and self.target.worker.replica_of:
            self.target.work.record_hit(match.tokens)

    def mark_waiting_for_encoders(self) -> None:
        if self._prefill:
            self._prefill.has_encoders = True

    def record_cached(self, tokens: int) -> None:
        """If the engine has lost a prefix, it has lost all older ones too: it evicted them, or restarted."""
        expected, self.expected_hit = self.expected_hit, None
        if expected and tokens < expected.tokens / 4 and expected.used_at < math.inf:
            self.rank.cache_floor = max(self.rank.cache_floor, expected.used_at)

    def mark_answered(self) -> None:
        """The worker has begun to respond."""
        self.target.record_progress(now := time.monotonic())
        if not self.is_answered:
            self.answered_at = now
            self._record_overlap()
            self.target.record_response(now - self.reserved_at)
            if self.target.worker.replica_of:
                self._record_wait(now - self.reserved_at)
        self.target.unanswered -= not (self.is_answered or self.is_released)
        self.is_answered = True
        self._end_prefill()
        self.target.record_change()

    def record_timing(self, tokens: int | None) -> None:
        """For learning the worker's capacity. `tokens` is None for a stream."""
        target, now = self.target, time.monotonic()
        began_at = self.reserved_at
        target.learned.record_end(self.in_flight, self.answered_at - began_at, now - began_at, tokens, now)
        if target.learned.value:
            target.update_limit()

    def release(self) -> None:
        if self.is_released:
            return
        self.is_released, target = True, self.target
        self._end_prefill()
        self.rank.load.in_flight -= 1
        target.in_flight -= 1
        del target.open_turns[bisect_left(target.open_turns, self._turn)]
        target.unanswered -= not self.is_answered
        target.unanswered_total += not self.is_answered
        target.suspects -= self._is_suspect
        target.record_change()
        if not target.in_flight:
            target.shared.busy.discard(target)
            if target.worker.lifecycle == "draining":
                target.shared.on_drain_progress()

    def _record_wait(self, secs: float) -> None:
        work, prefill, was_alone = self.target.work, self._prefill, self.in_flight == 1
        if self.target.worker.spec.worker_type == "encode":
            work.record_image(secs, was_alone=was_alone)
        elif prefill and prefill.is_visible and not (was_alone or prefill.has_encoders):
            work.queued_secs += max(secs - self.rank.load.prefill_secs(prefill.tokens), 0)

    def _record_overlap(self) -> None:
        target = self.target
        if not self.is_released:
            target.learned.record_output(
                bisect_right(target.open_turns, self._turn) + target.others_in_flight - target.others_unanswered
            )
            if target.learned.value:
                target.update_limit()

    def _end_prefill(self) -> None:
        if self._prefill:
            self.rank.load.end_prefill(self._prefill, is_answered=self.is_answered, now=time.monotonic())
            self.target.shared.changed_tokens -= self._prefill.tokens
            self._prefill = None
            if self.target.learned.prefills_in_turn_until:
                self.target.shared.on_room()
