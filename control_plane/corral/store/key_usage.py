"""Usage by key, model and day. It is kept for good."""

from collections.abc import Mapping

import sqlalchemy as sa
from msgspec.structs import asdict

from corral.domain.errors import InvalidRequest
from corral.domain.key_usage import UsageCounts, UsageOf, UsageQuery, UsageRow
from corral.store.database import Transaction
from corral.store.tables import key_usage, usage_batches

MAX_ROWS = 200_000

_COUNTS = UsageCounts.__struct_fields__
_ADD = (
    key_usage.update()
    .where(*(column == sa.bindparam(f"of_{column.name}") for column in key_usage.primary_key))
    .values({name: key_usage.c[name] + sa.bindparam(f"more_{name}") for name in _COUNTS})
)
# Longer than a router goes on trying to write one batch.
_BATCHES_KEPT_SECS = 90 * 86_400


def claim_batch(tx: Transaction, router_id: str, number: int) -> bool:
    """False if it is already stored. A router that never heard of its commit sends the same batch again."""
    own = usage_batches.c.router_id == router_id
    if (last := tx.execute(sa.select(usage_batches.c.number).where(own)).scalar()) is None:
        tx.execute(usage_batches.insert().values(router_id=router_id, number=number, at=tx.now))
    elif last < number:
        tx.execute(usage_batches.update().where(own).values(number=number, at=tx.now))
    return last is None or last < number


def add(tx: Transaction, batch: Mapping[UsageOf, UsageCounts]) -> None:
    for of, counts in batch.items():
        values = {"of_day": of.day, "of_key_id": of.key_id, "of_model": of.model}
        if tx.execute(_ADD, values | {f"more_{name}": count for name, count in asdict(counts).items()}).rowcount == 0:
            tx.execute(key_usage.insert(), of._asdict() | asdict(counts))


def report(tx: Transaction, query: UsageQuery) -> list[UsageRow]:
    groups, columns = [key_usage.c[name] for name in query.by], key_usage.c
    conditions = [
        *([columns.day >= query.first_day] if query.first_day else []),
        *([columns.day <= query.last_day] if query.last_day else []),
        *([columns["key"] == query.key] if query.key else []),
        *([columns.model == query.model] if query.model else []),
    ]
    sums = (sa.cast(sa.func.coalesce(sa.func.sum(columns[name]), 0), sa.BigInteger).label(name) for name in _COUNTS)
    rows = tx.execute(sa.select(*groups, *sums).where(*conditions).group_by(*groups).limit(MAX_ROWS + 1)).all()
    if len(rows) > MAX_ROWS:
        raise InvalidRequest(f"That is more than {MAX_ROWS:,} rows. Ask for fewer days or dimensions", param="from")
    # Sorted here, since databases order text differently.
    return [UsageRow(**row._mapping) for row in sorted(rows, key=tuple) if row.requests or not groups]


def tokens_in_month(tx: Transaction, key_id: str, month: str) -> int:
    tokens = sa.func.sum(key_usage.c.prompt_tokens + key_usage.c.output_tokens)
    in_month = key_usage.c.day.between(f"{month}-01", f"{month}-31")
    return int(tx.execute(sa.select(tokens).where(in_month, key_usage.c.key_id == key_id)).scalar() or 0)


def prune(tx: Transaction) -> None:
    tx.execute(usage_batches.delete().where(usage_batches.c.at < tx.now - _BATCHES_KEPT_SECS))
