"""Each router's claim on each key's limits."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping

import sqlalchemy as sa
from msgspec.structs import asdict, replace

from corral.domain import quotas
from corral.domain.keys import NO_LIMITS, Key, Limits
from corral.domain.quotas import MONTH, NOTHING, Claim, Grant
from corral.store import key_usage
from corral.store.database import Transaction
from corral.store.tables import key_quotas, routers

# In place of a router's id, for what the key had used in the month before any router began to count.
_EARLIER = ""
_KEPT_SECS = 40 * 86_400


def live_routers(tx: Transaction) -> set[str]:
    return set(tx.execute(sa.select(routers.c.id).where(routers.c.lease_until >= tx.now)).scalars())


def news(tx: Transaction, own_id: str, since: float) -> tuple[float, set[str], set[str]]:
    """The time, the routers that are reporting, and the keys on which others have changed their claims."""
    changed = sa.select(key_quotas.c.key_id).where(key_quotas.c.updated_at >= since, key_quotas.c.router_id != own_id)
    return tx.now, live_routers(tx), set(tx.execute(changed).scalars())


def exchange(tx: Transaction, own_id: str, claims: Mapping[str, tuple[Limits, Claim]]) -> dict[str, Grant]:
    """By key id, store a router's claims and give it its quotas. Claims hold totals, so repeating one does no harm."""
    live, stored, grants = live_routers(tx) | {own_id}, _read(tx, claims), {}
    for key_id, (limits, own) in claims.items():
        rows = stored[key_id]
        if _EARLIER not in rows:
            # Afterwards the claims count the month, since stored usage lags behind them.
            earlier = 0 if any(claim.used[MONTH] for claim in rows.values()) else _this_month(tx, key_id)
            rows[_EARLIER] = Claim(quotas.month_of(tx.now), (0, 0, 0, earlier))
            _put(tx, key_id, _EARLIER, rows[_EARLIER])
        current = {router_id: rows.get(router_id) for router_id in live}
        gone = [quotas.after_leaving(claim, tx.now) for one, claim in rows.items() if one not in live]
        grants[key_id] = quotas.divide(limits, own_id, current | {own_id: own}, gone)
        # Until it has this answer the router admits by its old quota, so only its next claim can give that up.
        held = tuple(map(max, own.quota, grants[key_id].quota))
        if (claim := replace(own, quota=held)) != current[own_id]:
            _put(tx, key_id, own_id, claim)
    return grants


def remaining(tx: Transaction, keys: Iterable[Key]) -> dict[str, dict[str, int]]:
    """By key id and the limit's name, for the limits that are set."""
    limited = {key.id: key.limits for key in keys if key.limits != NO_LIMITS and key.state(tx.now) == "active"}
    live, stored, found = live_routers(tx), _read(tx, limited), {}
    for key_id, limits in limited.items():
        rows = stored[key_id].items()
        claims = [claim if one in live else quotas.after_leaving(claim, tx.now) for one, claim in rows]
        used = quotas.total_used(claims) if claims else (*NOTHING[:MONTH], _this_month(tx, key_id))
        pairs = zip(asdict(limits).items(), used, strict=True)
        found[key_id] = {name: max(limit - spent, 0) for (name, limit), spent in pairs if limit}
    return found


def reset(tx: Transaction, key_id: str) -> None:
    tx.execute(key_quotas.delete().where(key_quotas.c.key_id == key_id))


def prune(tx: Transaction) -> None:
    tx.execute(key_quotas.delete().where(key_quotas.c.updated_at < tx.now - _KEPT_SECS))


def _this_month(tx: Transaction, key_id: str) -> int:
    return key_usage.tokens_in_month(tx, key_id, quotas.month_of(tx.now))


def _read(tx: Transaction, key_ids: Collection[str]) -> dict[str, dict[str, Claim]]:
    """By key id and router id. What an earlier month used is left out."""
    found: dict[str, dict[str, Claim]] = defaultdict(dict)
    month = quotas.month_of(tx.now)
    for key_id, router_id, claim, _ in tx.execute(key_quotas.select().where(key_quotas.c.key_id.in_(key_ids))):
        if claim.month != month:
            claim = replace(claim, used=(*claim.used[:MONTH], 0), quota=(*claim.quota[:MONTH], 0))
        found[key_id][router_id] = claim
    return found


def _put(tx: Transaction, key_id: str, router_id: str, claim: Claim) -> None:
    own = key_quotas.update().where(key_quotas.c.key_id == key_id, key_quotas.c.router_id == router_id)
    if tx.execute(own.values(claim=claim, updated_at=tx.now)).rowcount == 0:
        tx.execute(key_quotas.insert().values(key_id=key_id, router_id=router_id, claim=claim, updated_at=tx.now))
