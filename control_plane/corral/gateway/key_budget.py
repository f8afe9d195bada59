"""What one key has used of its limits on this router, and the quota that this router has for it."""

import calendar
import math
import time
from collections import Counter, deque
from dataclasses import replace

from msgspec.structs import astuple

from corral.domain.errors import Overloaded
from corral.domain.keys import Limits
from corral.domain.quotas import (
    CONCURRENT,
    MONTH,
    NOTHING,
    REQUESTS,
    TOKENS,
    WINDOW_SECS,
    Amounts,
    Claim,
    Expiries,
    Grant,
    month_of,
)
from corral.telemetry.context import RequestContext

_DEMAND_SECS = _EXPIRY_STEP_SECS = 3
# Reserved for an answer with no `max_tokens`, until the key's own answers tell better.
_FIRST_OUTPUT_TOKENS = 256
_USUAL_WEIGHT = 0.2
# Until a router hears that others have freed something.
_NEWS_SECS = 2


class SlidingWindow:
    """A sum over the last `secs`, counted in whole seconds."""

    def __init__(self, secs: int) -> None:
        self._secs = secs
        self._slots: deque[list[int]] = deque()
        self.total = 0

    @property
    def frees_at(self) -> int:
        return self._slots[0][0] + self._secs if self._slots else 0

    def expiries(self) -> Expiries:
        """In steps of a few seconds, rounded up, to keep a claim small."""
        found: Counter[int] = Counter()
        for second, amount in self._slots:
            found[-(-(second + self._secs) // _EXPIRY_STEP_SECS) * _EXPIRY_STEP_SECS] += amount
        return tuple(found.items())

    def add(self, amount: int, now: float) -> None:
        if self._slots and self._slots[-1][0] >= int(now):
            self._slots[-1][1] += amount
        else:
            self._slots.append([int(now), amount])
        self.total += amount

    def take_back(self, added_at: float) -> None:
        if slot := next((slot for slot in reversed(self._slots) if slot[0] == int(added_at) and slot[1]), None):
            slot[1], self.total = slot[1] - 1, self.total - 1

    def expire(self, now: float) -> None:
        while self._slots and self._slots[0][0] + self._secs <= now:
            self.total -= self._slots.popleft()[1]

    def time_below(self, total: int) -> int:
        """When its sum falls below that, or 0 if it never does."""
        left = self.total
        for second, amount in self._slots:
            if (left := left - amount) < total:
                return second + self._secs
        return 0


class KeyBudget:
    """Times are seconds since the epoch, since other routers read them."""

    def __init__(self, limits: Limits, routers: int) -> None:
        self._windows = SlidingWindow(WINDOW_SECS), SlidingWindow(WINDOW_SECS)
        self._demand = SlidingWindow(_DEMAND_SECS)
        #: For each open request, the tokens that are reserved for it, and when it was admitted.
        self._open: dict[RequestContext, tuple[int, float]] = {}
        self._reserved_tokens = self._month_tokens = 0
        self._month, self._expired_at = month_of(time.time()), 0
        #: By the order of size of the requests' `max_tokens`.
        self._usual_output: dict[int, float] = {}
        #: What the requests that wait for more quota need.
        self.waiting_requests = self.waiting_tokens = 0
        self.grant = Grant(NOTHING, NOTHING, (0, 0), NOTHING)
        self.set_limits(limits, routers)

    def set_limits(self, limits: Limits, routers: int) -> None:
        """Until the next exchange, the router takes an equal share."""
        self.limits, self.routers = limits, routers
        self.amounts: Amounts = tuple(limit or 0 for limit in astuple(limits))
        self.limited = [index for index, limit in enumerate(self.amounts) if limit]
        others = self.grant.used_by_others
        share = tuple(max(limit - used, 0) // routers for limit, used in zip(self.amounts, others, strict=True))
        # Only the database knows what was used earlier in the month.
        self.take(Grant((*share[:MONTH], 0), others, self.grant.others_free_at, share))

    def take(self, grant: Grant) -> None:
        self.grant, self._granted_at = grant, time.time()
        bounds = zip(self.amounts, grant.quota, grant.used_by_others, strict=True)
        self._most = [min(quota, limit - others) if limit else math.inf for limit, quota, others in bounds]

    def cut_off_grant(self, now: float) -> Grant:
        """After a minute, what the others had used has left their windows, and the routers share equally."""
        fallback, others = self.grant.fallback, self.grant.used_by_others
        if now - self._granted_at > WINDOW_SECS:
            fallback = (*(-(-limit // self.routers) for limit in self.amounts[:MONTH]), fallback[MONTH])
            others = (*NOTHING[:MONTH], others[MONTH])
        return replace(self.grant, quota=fallback, used_by_others=others)

    def used(self, now: float) -> Amounts:
        if int(now) != self._expired_at:
            self._expire(now)
        requests, tokens = self._windows
        reserved = self._reserved_tokens
        return requests.total, tokens.total + reserved, len(self._open), self._month_tokens + reserved

    def estimate(self, prompt_tokens: int, max_tokens: int) -> int:
        usual = round(self._usual_output.get(max_tokens.bit_length(), max_tokens or _FIRST_OUTPUT_TOKENS))
        return max(prompt_tokens + min(usual, max_tokens or usual), 1)

    def record_demand(self, now: float) -> None:
        self._demand.add(1, now)

    def begin_if_plenty(self, context: RequestContext, estimate: int) -> bool:
        """Begins the request if all of it fits in this router's quota."""
        requests, tokens, running, month = self.used(now := time.time())
        most = self._most
        if requests < most[0] and tokens + estimate <= most[1] and running < most[2] and month + estimate <= most[3]:
            self.begin(context, estimate, now)
            return True
        return False

    def headers(self, used_by_others: Amounts) -> list[tuple[bytes, bytes]]:
        headers: list[tuple[bytes, bytes]] = []
        if limit := self.amounts[REQUESTS]:
            left = max(limit - self._windows[REQUESTS].total - used_by_others[REQUESTS], 0)
            headers += (b"x-ratelimit-limit-requests", b"%d" % limit), (b"x-ratelimit-remaining-requests", b"%d" % left)
        if limit := self.amounts[TOKENS]:
            left = max(limit - self._windows[TOKENS].total - self._reserved_tokens - used_by_others[TOKENS], 0)
            headers += (b"x-ratelimit-limit-tokens", b"%d" % limit), (b"x-ratelimit-remaining-tokens", b"%d" % left)
        return headers

    def begin(self, context: RequestContext, estimate: int, now: float) -> None:
        self._demand.add(1, now)
        self._windows[REQUESTS].add(1, now)
        self._open[context] = estimate, now
        self._reserved_tokens += estimate

    def end(self, context: RequestContext, max_tokens: int) -> None:
        reserved, began_at = self._open.pop(context)
        self._reserved_tokens -= reserved
        if tokens := context.used_tokens:
            self._windows[TOKENS].add(tokens, time.time())
            self._month_tokens += tokens
            usual = self._usual_output.get(size := max_tokens.bit_length(), context.output_tokens)
            self._usual_output[size] = usual + (context.output_tokens - usual) * _USUAL_WEIGHT
        elif context.error == Overloaded.code and not context.tries:
            # Or a client that retries as it is told would use up its limit while it is served nothing.
            self._windows[REQUESTS].take_back(began_at)

    def claim(self, now: float) -> Claim:
        used, requests, tokens = self.used(now), self.waiting_requests, self.waiting_tokens
        frees_at = (self._windows[REQUESTS].frees_at, self._windows[TOKENS].frees_at)
        needed = (requests, tokens, requests, tokens)
        expiries = (self._windows[REQUESTS].expiries(), self._windows[TOKENS].expiries())
        return Claim(self._month, used, needed, self._demand.total, frees_at, self.grant.quota, expiries)

    def secs_until_free(self, index: int, now: float, used_by_others: int) -> float:
        if index == CONCURRENT:
            return 1
        if index == MONTH:
            year, month = time.gmtime(now)[:2]
            return calendar.timegm((year + month // 12, month % 12 + 1, 1, 0, 0, 0)) - now
        reserved = self._reserved_tokens if index == TOKENS else 0
        own = self._windows[index].time_below(self.amounts[index] - used_by_others - reserved)
        # Tokens that are reserved leave the window a minute after their request ends.
        others = self.grant.others_free_at[index] and self.grant.others_free_at[index] + _NEWS_SECS
        soonest = min(filter(None, (own, others)), default=now + WINDOW_SECS)
        return min(max(soonest - now, 1), WINDOW_SECS)

    def _expire(self, now: float) -> None:
        self._expired_at = int(now)
        for window in (*self._windows, self._demand):
            window.expire(now)
        for context, (reserved, began_at) in self._open.items():
            if (tokens := context.used_tokens) > reserved:  # a stream has passed its estimate
                self._open[context], self._reserved_tokens = (
                    (tokens, began_at),
                    self._reserved_tokens + tokens - reserved,
                )
        if (month := month_of(now)) != self._month:
            self._month, self._month_tokens = month, 0
            self.grant = replace(self.grant, used_by_others=(*self.grant.used_by_others[:MONTH], 0))
            self.set_limits(self.limits, self.routers)
