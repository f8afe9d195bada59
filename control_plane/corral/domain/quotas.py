"""Dividing a key's limits between routers.

Each router holds a quota, and admits requests by it without asking anyone. Quotas never add up to more than the limit:
a router takes only what the others have given up.
"""

import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from msgspec import Struct
from msgspec.structs import astuple

from corral.domain.keys import Limits

WINDOW_SECS = 60
#: One number for each limit, in the order of the fields of `Limits`.
Amounts = tuple[int, ...]
Expiries = tuple[tuple[int, int], ...]
LIMIT_NAMES = Limits.__struct_fields__
REQUESTS, TOKENS, CONCURRENT, MONTH = range(len(LIMIT_NAMES))
NOTHING: Amounts = (0,) * len(LIMIT_NAMES)
# An idle router keeps a little, for the first requests that come to it.
_IDLE_DEMAND = 0.2


class Claim(Struct, frozen=True, omit_defaults=True):
    """One router's part of one key's limits."""

    month: str
    used: Amounts = NOTHING
    #: What the requests that wait for more quota need.
    needed: Amounts = NOTHING
    #: The key's requests there in the last few seconds.
    demand: int = 0
    #: When the oldest of its requests, and of its tokens, leave the window. 0 if it has none.
    frees_at: tuple[int, int] = (0, 0)
    quota: Amounts = NOTHING
    #: For its requests and its tokens, when how many leave the window. Others need that once the router has left.
    expiries: tuple[Expiries, Expiries] = ((), ())


@dataclass(frozen=True)
class Grant:
    quota: Amounts
    used_by_others: Amounts
    others_free_at: tuple[int, int]
    #: For when the database is out of reach: what it has used, and an equal share of what is free.
    fallback: Amounts
    #: Whether requests on other routers wait for quota.
    is_wanted_elsewhere: bool = False


def month_of(secs: float) -> str:
    return time.strftime("%Y-%m", time.gmtime(secs))


def after_leaving(claim: Claim, now: float) -> Claim:
    """What still counts of a router that has stopped reporting."""
    requests, tokens = ([(at, amount) for at, amount in expiries if at > now] for expiries in claim.expiries)
    used = (sum(amount for _, amount in requests), sum(amount for _, amount in tokens), 0, claim.used[MONTH])
    return Claim(claim.month, used, frees_at=(min(requests, default=(0,))[0], min(tokens, default=(0,))[0]), quota=used)


def total_used(claims: Sequence[Claim]) -> Amounts:
    return tuple(map(sum, zip(NOTHING, *(claim.used for claim in claims), strict=True)))


def divide(limits: Limits, own_id: str, live: Mapping[str, Claim | None], gone: Sequence[Claim]) -> Grant:
    """`live` has the router's own new claim. A router with no claim yet is taken to use its equal share."""
    own = live[own_id]
    assert own
    claims = {router_id: claim for router_id, claim in sorted(live.items()) if claim}
    others = [*gone, *(claim for router_id, claim in claims.items() if router_id != own_id)]
    used_by_others = total_used(others)
    quota, fallback = [], []
    for index, limit in enumerate(limit or 0 for limit in astuple(limits)):
        free = max(limit - used_by_others[index] - own.used[index], 0)
        unclaimed = free * (len(live) - len(claims)) // len(live)
        held = sum(max(claim.quota[index] - claim.used[index], 0) for claim in others) + unclaimed
        quota.append(own.used[index] + max(min(_share(free - unclaimed, index, own_id, claims), free - held), 0))
        fallback.append(own.used[index] + -(-free // len(live)))
    soonest = [
        min(filter(None, (claim.frees_at[index] for claim in others)), default=0) for index in (REQUESTS, TOKENS)
    ]
    is_wanted = any(claim.needed != NOTHING for claim in others)
    return Grant(tuple(quota), used_by_others, (soonest[0], soonest[1]), tuple(fallback), is_wanted)


def _share(free: int, index: int, own_id: str, claims: Mapping[str, Claim]) -> int:
    """Waiting requests come first, and the rest goes by demand. Every router works out the same shares."""
    for_waiting = {}
    for router_id, claim in claims.items():
        for_waiting[router_id] = min(claim.needed[index], free)
        free -= for_waiting[router_id]
    demands = {router_id: claim.demand or _IDLE_DEMAND for router_id, claim in claims.items()}
    shares = {router_id: int(free * demand / sum(demands.values())) for router_id, demand in demands.items()}
    shares[max(demands, key=demands.__getitem__)] += free - sum(shares.values())
    return for_waiting[own_id] + shares[own_id]
