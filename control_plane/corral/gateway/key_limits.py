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

    def budget_of(self, key_id: str | None) -> KeyBudget | None:
        """None for a caller with no limits."""
        if self._snapshot() is not self._known:
            self._follow_keys()
        if budget := self._budgets.get(key_id or ""):
            self._active.add(key_id or "")
        return budget

    def admit_at_once(self, budget: KeyBudget, exchange: Exchange, estimate: int) -> bool:
        """The usual case, kept cheap. If it is False, `admit` decides."""
        if self.is_cut_off or not budget.begin_if_plenty(exchange.context, estimate):
            return False
        exchange.added_headers = budget.headers(budget.grant.used_by_others)
        return True

    async def admit(self, budget: KeyBudget, exchange: Exchange, estimate: int) -> None:
        now = time.time()
        lacking, is_spent = self._lacking(budget, estimate, now, waiting=budget.waiting_requests)
        if lacking is not None:
            budget.record_demand(now)
        if lacking is not None and not is_spent:
            lacking = await self._wait_for_quota(budget, estimate)
            now = time.time()
        if lacking is None:
            budget.begin(exchange.context, estimate, now)
        exchange.added_headers = budget.headers(self._grant(budget, now).used_by_others)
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
            frees_at = min(filter(None, budget.grant.others_free_at), default=0)
            if key_id in asked or 0 < frees_at <= now or (limits, claim) != self._claimed.get(key_id):
                found[key_id] = limits, claim
            elif not (frees_at or claim.demand or any(claim.used[:MONTH])):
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
    def has_news(self) -> bool:
        """Whether a key has limits that no exchange has had yet."""
        return any(self._claimed.get(key_id, (None,))[0] != self._budgets[key_id].limits for key_id in self._active)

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

    def _refuse(self, budget: KeyBudget, exchange: Exchange, index: int, now: float) -> RateLimited:
        self._refusals[LIMIT_NAMES[index]] += 1
        secs = math.ceil(budget.secs_until_free(index, now, self._grant(budget, now).used_by_others[index]))
        # They tell of the limit that was met, even if that is not one of OpenAI's two.
        unit, limit = b"requests" if index in (REQUESTS, CONCURRENT) else b"tokens", budget.amounts[index]
        exchange.added_headers += [
            (b"retry-after", b"%d" % secs),
            (b"x-ratelimit-limit-" + unit, b"%d" % limit),
            (b"x-ratelimit-remaining-" + unit, b"0"),
            (b"x-ratelimit-reset-" + unit, b"%ds" % secs),
        ]
        name = exchange.context.caller.name
        message = f"The key {name!r} is at its limit of {limit:,} {_UNITS[index]} ({LIMIT_NAMES[index]})"
        return RateLimited(message, code="insufficient_quota" if index == MONTH else None, param=LIMIT_NAMES[index])
