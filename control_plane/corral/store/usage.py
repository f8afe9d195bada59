"""The last hour's usage, summed over all routers."""

import time
from collections.abc import Mapping

from corral.domain.usage import KEPT_SECS, SLOT_SECS, Usage
from corral.store.database import Transaction
from corral.store.tables import usage

_MARGIN_SECS = 120


def add(tx: Transaction, slots: Mapping[int, Usage]) -> None:
    skew = round((tx.now - time.time()) / SLOT_SECS)
    for slot, counts in slots.items():
        own = usage.c.slot == slot + skew
        if stored := tx.execute(usage.select().where(own)).first():
            stored.counts.add(counts)
            tx.execute(usage.update().where(own).values(counts=stored.counts))
        else:
            tx.execute(usage.insert().values(slot=slot + skew, counts=counts))


def since(tx: Transaction, first_slot: int) -> dict[int, Usage]:
    return {row.slot: row.counts for row in tx.execute(usage.select().where(usage.c.slot >= first_slot))}


def prune(tx: Transaction) -> None:
    tx.execute(usage.delete().where(usage.c.slot < int(tx.now - KEPT_SECS - _MARGIN_SECS) // SLOT_SECS))
