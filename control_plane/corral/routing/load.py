"""What a router knows of the work on one rank: its own requests, and what the engine last reported."""

from dataclasses import dataclass
from itertools import islice

from corral.domain.engine_reports import RankLoad

# In tokens a second, until first tokens tell better.
_ASSUMED_RATE = 5000.0
# The time of a shorter prefill is mostly overhead.
_MIN_TIMED_TOKENS = 256
_KEPT_WEIGHT = 0.9
# What unheard routers have likely sent since the report, to a rank that they have had to themselves. Allowing for it
# makes routers settle on different ranks, where they would otherwise all pick the same idle one at once.
_UNSEEN_PROMPTS = 2.5
_MIN_SHARE = 0.02
_MAX_HINTED = 64


@dataclass(eq=False, slots=True)
class Prefill:
    #: Those that the worker is not believed to have cached.
    tokens: int
    #: Whether the router will see its first token.
    is_visible: bool
    sent_at: float
    #: It waits for encode workers too, so its time says nothing of this worker's speed.
    has_encoders: bool = False
    #: Tells it from this router's others on the rank. 0 for another router's, whose end may be no first token.
    number: int = 0


class Load:
    """Prefills are taken to run one after another, in the order that they were sent."""

    def __init__(self) -> None:
        self.in_flight = 0
        self.report: RankLoad | None = None
        #: Requests sent since the report.
        self.sent_since = 0
        self._prefills: dict[Prefill, None] = {}
        self._tokens = 0
        #: When the first of the prefills began.
        self._since = 0.0
        self._rate = _ASSUMED_RATE
        self._timed_tokens = self._timed_secs = 0.0
        #: What the routers that this one does not hear had there at the report.
        self._foreign_requests = 0
        self._foreign_waiting = 0
        self._foreign_share = 0.0
        self._reported_at = 0.0
        #: What the routers that this one hears have there: in all, and by router its requests and its prefills.
        self.hinted_requests = self._numbered = 0
        self._hints: dict[str, tuple[int, dict[int, Prefill]]] = {}

    @property
    def requests(self) -> int:
        """Of all routers."""
        return self.in_flight + self.hinted_requests + self._foreign_requests

    @property
    def is_prefilling(self) -> bool:
        return bool(self._prefills)

    @property
    def timed_rate(self) -> float | None:
        """Prompt tokens a second, once first tokens have shown that."""
        return self._timed_tokens / self._timed_secs if self._timed_secs else None

    def prefill_secs(self, tokens: int) -> float:
        return tokens / self._rate

    def queued_tokens(self, now: float, usual_tokens: float) -> float:
        """Uncached prompt tokens that a request sent now would wait for."""
        queued = self._own_tokens(now) if self._prefills else 0.0
        if self._foreign_share and (report := self.report):
            each = report.num_waiting_uncached_tokens / max(report.num_waiting_reqs, 1) or usual_tokens
            queued += max(self._foreign_waiting * each - (now - self._reported_at) * self._rate, 0)
            queued += self._foreign_share * _UNSEEN_PROMPTS * usual_tokens
        return queued

    def tokens_left(self, now: float) -> float:
        """Of this router's prompts, if the engine has kept its pace. So a late first token holds nothing up."""
        return self._tokens - (now - self._since) * self._rate if self._prefills else 0.0

    def begin_prefill(self, tokens: int, *, is_visible: bool, now: float) -> Prefill:
        if self._prefills:
            self._own_tokens(now)
        if not self._prefills:
            self._since = now
        self._numbered += 1
        prefill = Prefill(tokens, is_visible, now, number=self._numbered)
        self._prefills[prefill] = None
        self._tokens += tokens
        return prefill

    def end_prefill(self, prefill: Prefill, *, is_answered: bool, now: float) -> None:
        if is_answered and not prefill.is_visible and now > prefill.sent_at:
            self._bound_rate(prefill.tokens / (now - prefill.sent_at))
        if prefill not in self._prefills:
            return
        if is_answered and prefill.is_visible:
            while not (first := next(iter(self._prefills))).is_visible:
                self._remove(first)
                self._since = now
        if next(iter(self._prefills)) is prefill:
            is_telling = prefill.is_visible and prefill.tokens >= _MIN_TIMED_TOKENS and not prefill.has_encoders
            if is_answered and is_telling and now > self._since:
                self._timed_tokens = self._timed_tokens * _KEPT_WEIGHT + prefill.tokens
                self._timed_secs = self._timed_secs * _KEPT_WEIGHT + now - self._since
                self._rate = self._timed_tokens / self._timed_secs
            self._since = now
        self._remove(prefill)

    def own_prefills(self) -> list[tuple[int, int, bool]]:
        own = (one for one in self._prefills if one.number)
        return [(one.number, one.tokens, one.is_visible) for one in islice(own, _MAX_HINTED)] if self._prefills else []

    def take_hint(self, router_id: str, in_flight: int, prefills: list[tuple[int, int, bool]], now: float) -> None:
        """Its prefills take their places among this router's own."""
        before, known = self._hints.pop(router_id, (0, {}))
        self.hinted_requests += in_flight - before
        self.sent_since += max(in_flight - before, 0)
        current = {number: known.pop(number, None) for number, _, _ in prefills}
        for ended in known.values():
            if ended in self._prefills:
                self._since = now if next(iter(self._prefills)) is ended else self._since
                self._remove(ended)
        for number, tokens, is_visible in prefills:
            known[number] = current[number] or self.begin_prefill(tokens, is_visible=is_visible, now=now)
            known[number].number = 0
        if in_flight or prefills:
            self._hints[router_id] = in_flight, {number: known[number] for number in current}

    def take_report(self, report: RankLoad | None, own_before: int, now: float) -> None:
        """`own_before` is what was in flight when the engine was asked. None forgets the last report."""
        self.report, self.sent_since, self._reported_at = report, 0, now
        total = report.num_running_reqs + report.num_waiting_reqs if report else 0
        foreign = self._foreign_requests = max(total - max(own_before, self.in_flight + self.hinted_requests), 0)
        waiting = report.num_waiting_reqs if report else 0
        self._foreign_waiting = min(max(waiting - max(len(self._prefills) - 1, 0), 0), foreign)
        share = (self._foreign_share + foreign / total) / 2 if total else self._foreign_share * _KEPT_WEIGHT
        self._foreign_share = share if foreign or share > _MIN_SHARE else 0.0

    def _bound_rate(self, least: float) -> None:
        """A whole answer's time gives only a lower bound, and a cache hit that was not foreseen inflates it."""
        usual = self.timed_rate or _ASSUMED_RATE
        self._rate = max(min(least, 2 * self._rate), self._rate * _KEPT_WEIGHT, usual)

    def _own_tokens(self, now: float) -> float:
        while self._prefills:
            first, done = next(iter(self._prefills)), (now - self._since) * self._rate
            if first.is_visible or done < first.tokens:
                return self._tokens - min(done, first.tokens)
            self._since += first.tokens / self._rate
            self._remove(first)
        return 0.0

    def _remove(self, prefill: Prefill) -> None:
        del self._prefills[prefill]
        self._tokens -= prefill.tokens
