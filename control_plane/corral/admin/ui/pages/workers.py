"""The table of workers."""

import re
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from corral.admin.ui.context import Page, PageContext
from corral.admin.ui.routes import page
from corral.domain.specs import ROLES
from corral.domain.workers import Status, Traffic, Worker
from corral.fleet.service import Fleet

FILTERS = ("q", "status", "model", "role", "pool")
#: Worst first.
STATUSES: tuple[Status, ...] = ("failed", "not_ready", "pending", "draining", "drained", "ready")

_SHORT_ID = 8


@dataclass(frozen=True, slots=True)
class Row:
    worker: Worker
    traffic: Traffic

    @property
    def engine(self) -> str:
        return self.worker.facts.runtime_type if self.worker.facts else ""

    @property
    def note(self) -> str:
        return "; ".join(filter(None, (self.worker.drain_reason, self.worker.last_error or self.traffic.error)))

    def matches(self, words: list[str]) -> bool:
        worker, spec = self.worker, self.worker.spec
        labels = (f"{name}={value}" for name, value in spec.labels.items())
        text = " ".join([spec.url, spec.pool, self.engine, self.note, *worker.model_ids, *labels]).casefold()
        return all(word in text or (len(word) >= _SHORT_ID and worker.id.startswith(word)) for word in words)


@lru_cache(maxsize=32_768)
def natural_key(text: str) -> tuple[str | int, ...]:
    """A sort key that puts gpu2 before gpu10."""
    return tuple(int(part) if index % 2 else part for index, part in enumerate(re.split(r"([0-9]+)", text)))


_SORT_KEYS: dict[str, Callable[[Row], Any]] = {
    "url": lambda row: natural_key(row.worker.spec.url),
    "status": lambda row: STATUSES.index(row.worker.status),
    "model": lambda row: row.worker.model_ids,
    "role": lambda row: ROLES.index(row.worker.spec.worker_type),
    "pool": lambda row: row.worker.spec.pool,
    "engine": lambda row: row.engine,
    "load": lambda row: row.traffic.in_flight,
    "requests": lambda row: row.traffic.requests_total,
    "note": lambda row: row.note,
}


async def all_rows(fleet: Fleet) -> list[Row]:
    traffic, snapshot = await fleet.traffic(), await fleet.feed.current()
    return [Row(worker, traffic(worker.id)) for worker in snapshot.workers.values()]


def matching(rows: list[Row], filters: Mapping[str, str]) -> list[Row]:
    search, status, model, role, pool = (filters.get(name, "") for name in FILTERS)
    words = search.casefold().split()
    return [
        row
        for row in rows
        if status in ("", row.worker.status)
        and role in ("", row.worker.spec.worker_type)
        and pool in ("", row.worker.spec.pool)
        and (not model or model in row.worker.model_ids)
        and (not words or row.matches(words))
    ]


@page("/workers")
async def workers(ctx: PageContext) -> Page:
    rows = await all_rows(ctx.fleet)
    sort = ctx.query["sort"] if ctx.query.get("sort", "").removeprefix("-") in _SORT_KEYS else "url"
    found = sorted(matching(rows, ctx.query), key=_SORT_KEYS["url"])
    found.sort(key=_SORT_KEYS[sort.removeprefix("-")], reverse=sort.startswith("-"))
    paging = ctx.paging.within(len(found))
    values = {
        "rows": found[paging.offset : paging.offset + paging.size],
        "total": len(found),
        "fleet_size": len(rows),
        "paging": paging,
        "sort": sort,
        "filters": {name: ctx.query.get(name, "") for name in FILTERS},
        "statuses": dict.fromkeys(STATUSES, 0) | Counter(row.worker.status for row in rows),
        "models": list(ctx.fleet.feed.snapshot.models),
        "pools": sorted({row.worker.spec.pool for row in rows}),
        "roles": ROLES,
    }
    return Page("workers.html", values)
