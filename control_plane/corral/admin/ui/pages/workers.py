"""The table of workers."""

import re
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from functools import lru_cache
from typing import Any

from corral.admin.ui.context import Page, PageContext
from corral.admin.ui.fleet_view import STATES, FleetView, WorkerRow
from corral.admin.ui.routes import page
from corral.domain.specs import ROLES

FILTERS = ("q", "status", "model", "role", "pool")


@lru_cache(maxsize=32_768)
def natural_key(text: str) -> tuple[str | int, ...]:
    """A sort key that puts gpu2 before gpu10."""
    return tuple(int(part) if index % 2 else part for index, part in enumerate(re.split(r"([0-9]+)", text)))


_SORT_KEYS: dict[str, Callable[[WorkerRow], Any]] = {
    "url": lambda row: natural_key(row.worker.spec.url),
    "status": lambda row: (STATES.index(row.state), not row.is_troubled),
    "model": lambda row: row.worker.model_ids,
    "role": lambda row: ROLES.index(row.worker.spec.worker_type),
    "pool": lambda row: row.worker.spec.pool,
    "engine": lambda row: row.engine,
    "load": lambda row: row.traffic.in_flight,
    "requests": lambda row: row.traffic.requests_total,
    "note": lambda row: row.note,
}


def matching(rows: Iterable[WorkerRow], filters: Mapping[str, str]) -> list[WorkerRow]:
    search, status, model, role, pool = (filters.get(name, "") for name in FILTERS)
    words = search.casefold().split()
    return [
        row
        for row in rows
        if status in ("", row.state)
        and role in ("", row.worker.spec.worker_type)
        and pool in ("", row.worker.spec.pool)
        and (not model or model in row.worker.model_ids)
        and (not words or row.matches(words))
    ]


@page("/workers")
async def workers(ctx: PageContext) -> Page:
    view = await FleetView.read(ctx.fleet)
    rows = view.rows.values()
    in_any_state = matching(rows, ctx.query | {"status": ""})
    sort = ctx.query["sort"] if ctx.query.get("sort", "").removeprefix("-") in _SORT_KEYS else "url"
    found = sorted(matching(in_any_state, {"status": ctx.query.get("status", "")}), key=_SORT_KEYS["url"])
    found.sort(key=_SORT_KEYS[sort.removeprefix("-")], reverse=sort.startswith("-"))
    paging = ctx.paging.within(len(found))
    values = {
        "rows": found[paging.offset : paging.offset + paging.size],
        "total": len(found),
        "matching_ids": sorted(row.worker.id for row in found),
        "fleet_size": len(rows),
        "paging": paging,
        "sort": sort,
        "filters": {name: ctx.query.get(name, "") for name in FILTERS},
        "states": dict.fromkeys(STATES, 0) | Counter(row.state for row in in_any_state),
        "models": list(view.snapshot.models),
        "pools": sorted({row.worker.spec.pool for row in rows}),
        "roles": ROLES,
    }
    return Page("workers.html", values)
