"""Admitting each key's requests within its limits, from memory. `fleet/quota_sync.py` keeps the quotas current."""

import asyncio
import math
import time
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import suppress
from operator import lt

from corral.domain.errors import RateLimited
from corral.domain.keys import NO_LIMITS, Limits
from corral.domain.quotas import CONCURRENT, LIMIT_NAMES, MONTH, REQUESTS, TOKENS, Claim, Grant
from corral.domain.snapshot import Snapshot
from corral.gateway.exchange import Exchange
from corral.gateway.key_budget import KeyBudget
from corral.telemetry.metrics import Metric, counter

# How long a request may wait for quota that other routers hold, when it would otherwise be refused.
_QUOTA_WAIT_SECS = 1.5
_UNITS = ("requests a minute", "tokens a minute", "requests at once", "tokens a month")
_HEADERS = {
    index: tuple(f"x-ratelimit-{field}-{name}".encode() for field in ("limit", "remaining", "reset"))
    for index, name in ((REQUESTS, "requests"), (TOKENS, "tokens"))
}


class KeyLimiter:
    def __init__(self, snapshot: Callable[[], Snapshot], key_news: asyncio.Event) -> None:
        self._snapshot = snapshot
        self._known: Snapshot | None = None
        self._budgets: dict[str, KeyBudget] = {}
        #: By key id, what was last exchanged.
        self._claimed: dict[str, tuple[Limits, Claim]] = {}
        self._active: set[str] = set()
        self._granted = asyncio.Event()
        self._refusals: Counter[str] = Counter()
        #: Set when an exchange should not wait for its time.
        self.wants_exchange = key_news
        self.routers = 1
        self.is_cut_off = False

    def admission(self, exchange: Exchange) -> "KeyAdmission | None":
        """None for a caller with no limits."""
        if (key_id := exchange.context.caller.key_id) is None:
            return None
        self._follow_keys()
        if (budget := self._budgets.get(key_id)) is None:
            return None
        self._active.add(key_id)
        return KeyAdmission(self, budget, exchange)

    async def admit(self, budget: KeyBudget, exchange: Exchange, estimate: int) -> None:
        now = time.time()
        budget.record_demand(now)
        lacking, is_spent = self._lacking(budget, estimate, now, waiting=budget.waiting_requests)
        if lacking is not None and not is_spent:
            lacking = await self._wait_for_quota(budget, estimate)
            now = time.time()
        if lacking is None:
            budget.begin(estimate, now)
        exchange.added_headers = self._headers(budget, now)
        if lacking is not None:
            raise self._refuse(budget, exchange, lacking, now)

    def claims(self, changed_elsewhere: Collection[str] | None) -> dict[str, tuple[Limits, Claim]]:
        """Those to exchange: this router's that have changed, and those that others have. None asks for all."""
        self._follow_keys()
        now, found = time.time(), {}
        asked = self._budgets.keys() if changed_elsewhere is None else self._budgets.keys() & changed_elsewhere
        for key_id in asked | (self._active & self._budgets.keys()):
            budget = self._budgets[key_id]
            limits, claim = budget.limits, budget.claim(now)
            if key_id in asked or (limits, claim) != self._claimed.get(key_id):
                found[key_id] = limits, claim
            elif not (claim.demand or any(claim.used[:MONTH])):
                self._active.remove(key_id)
        return found

    def take_grants(self, claims: Mapping[str, tuple[Limits, Claim]], grants: Mapping[str, Grant]) -> None:
        for key_id, grant in grants.items():
            if (budget := self._budgets.get(key_id)) and budget.limits == claims[key_id][0]:
                if grant.quota != budget.grant.quota:
                    self._active.add(key_id)
                if grant.is_wanted_elsewhere and any(map(lt, grant.quota, budget.grant.quota)):
                    self.wants_exchange.set()
                budget.take(grant)
                budget.routers, self._claimed[key_id] = self.routers, claims[key_id]
        self._wake_waiting()

    def cut_off(self) -> None:
        self.is_cut_off = True
        self._wake_waiting()

    def _wake_waiting(self) -> None:
        granted, self._granted = self._granted, asyncio.Event()
        granted.set()

    @property
    def has_limits(self) -> bool:
        self._follow_keys()
        return bool(self._budgets)

    @property
    def has_waiting(self) -> bool:
        return any(self._budgets[key_id].waiting_requests for key_id in self._active & self._budgets.keys())

    def metrics(self) -> Iterator[Metric]:
        refusals: dict[tuple[str, ...], float] = {(name,): self._refusals[name] for name in LIMIT_NAMES}
        yield counter("corral_key_refusals_total", "Requests refused for a key's limit.", ("limit",), refusals)

    def _follow_keys(self) -> None:
        if (snapshot := self._snapshot()) is self._known:
            return
        self._known, now = snapshot, time.time()
        limited = {k.id: k.limits for k in snapshot.keys.values() if k.limits != NO_LIMITS and k.state(now) == "active"}
        for key_id in self._budgets.keys() - limited.keys():
            del self._budgets[key_id]
            self._claimed.pop(key_id, None)
            self._active.discard(key_id)
        for key_id, limits in limited.items():
            if key_id not in self._budgets:
                self._budgets[key_id] = KeyBudget(limits, self.routers)
            elif self._budgets[key_id].limits != limits:
                self._budgets[key_id].set_limits(limits, self.routers)
            else:
                continue
            self._active.add(key_id)
            self.wants_exchange.set()

    def _grant(self, budget: KeyBudget, now: float) -> Grant:
        return budget.cut_off_grant(now) if self.is_cut_off else budget.grant

    def _lacking(self, budget: KeyBudget, estimate: int, now: float, waiting: int = 0) -> tuple[int | None, bool]:
        """The limit that this router has no quota left of, and whether the key has none left anywhere."""
        used, grant, lacking = budget.used(now), self._grant(budget, now), None
        quota, others = grant.quota, grant.used_by_others
        for index in budget.limited:
            left = budget.amounts[index] - others[index] - used[index]
            # The last request that a token limit admits may go past it.
            needed = max(min(estimate, left), 1) if index in (TOKENS, MONTH) else 1
            if quota[index] - used[index] >= needed and left > 0:
                continue
            # Other routers' requests may have ended since they last said.
            hoped = left + others[index] if index == CONCURRENT and self.routers > 1 else left
            if self.is_cut_off or hoped <= (waiting * needed):
                return index, True
            lacking = index
        return lacking, False

    async def _wait_for_quota(self, budget: KeyBudget, estimate: int) -> int | None:
        budget.waiting_requests += 1
        budget.waiting_tokens += estimate
        self.wants_exchange.set()
        try:
            with suppress(TimeoutError):
                async with asyncio.timeout(_QUOTA_WAIT_SECS):
                    while True:
                        await self._granted.wait()
                        lacking, is_spent = self._lacking(budget, estimate, time.time())
                        if lacking is None or is_spent:
                            break
            return self._lacking(budget, estimate, time.time())[0]
        finally:
            budget.waiting_requests -= 1
            budget.waiting_tokens -= estimate

    def _headers(self, budget: KeyBudget, now: float) -> list[tuple[bytes, bytes]]:
        headers, used, others = [], budget.used(now), self._grant(budget, now).used_by_others
        for index, (of_limit, of_remaining, of_reset) in _HEADERS.items():
            if limit := budget.amounts[index]:
                left = max(limit - used[index] - others[index], 0)
                secs = math.ceil(budget.secs_until_free(index, now, others[index])) if not left else 0
                headers += [(of_limit, b"%d" % limit), (of_remaining, b"%d" % left), (of_reset, b"%ds" % secs)]
        return headers

    def _refuse(self, budget: KeyBudget, exchange: Exchange, index: int, now: float) -> RateLimited:
        self._refusals[LIMIT_NAMES[index]] += 1
        secs = math.ceil(budget.secs_until_free(index, now, self._grant(budget, now).used_by_others[index]))
        exchange.added_headers.append((b"retry-after", b"%d" % secs))
        if index not in _HEADERS:  # so that a client always finds the limit that it has met
            own = _HEADERS[REQUESTS if index == CONCURRENT else TOKENS]
            others = [header for header in exchange.added_headers if header[0] not in own]
            exchange.added_headers = [
                *others,
                *zip(own, (b"%d" % budget.amounts[index], b"0", b"%ds" % secs), strict=True),
            ]
        name, limit = exchange.context.caller.name, f"{budget.amounts[index]:,} {_UNITS[index]}"
        message = f"The key {name!r} is at its limit of {limit} ({LIMIT_NAMES[index]})"
        return RateLimited(message, code="insufficient_quota" if index == MONTH else None, param=LIMIT_NAMES[index])


class KeyAdmission:
    """One request's use of its key's limits."""

    __slots__ = ("_budget", "_estimate", "_exchange", "_limiter")

    def __init__(self, limiter: KeyLimiter, budget: KeyBudget, exchange: Exchange) -> None:
        self._limiter, self._budget, self._exchange = limiter, budget, exchange
        self._estimate = 0

    async def enter(self, prompt_tokens: int, max_tokens: int) -> None:
        self._estimate = self._budget.estimate(prompt_tokens, max_tokens)
        await self._limiter.admit(self._budget, self._exchange, self._estimate)

    def leave(self) -> None:
        context = self._exchange.context
        self._budget.end(self._estimate, context.used_tokens, context.output_tokens)
