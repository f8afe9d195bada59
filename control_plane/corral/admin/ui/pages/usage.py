"""Who used what: charts, a table and its export."""

import asyncio
from dataclasses import replace
from datetime import UTC, date, datetime, timedelta
from typing import Any

from litestar import Response

from corral.admin.ui import usage_charts
from corral.admin.ui.context import KEEPALIVE_URL, Page, PageContext, Paging, url
from corral.admin.ui.routes import download, page
from corral.admin.usage import csv_response, read_query, to_csv
from corral.domain.errors import InvalidRequest
from corral.domain.key_usage import Dimension, UsageCounts, UsageQuery
from corral.store import key_usage
from corral.store.database import Transaction

_GROUPINGS = {
    "key": "By key",
    "model": "By model",
    "day": "By day",
    "key,model": "By key and model",
    "day,key": "By day and key",
    "day,model": "By day and model",
    "day,key,model": "By day, key and model",
}
_DEFAULT_DAYS = 30
# A larger report is too costly to read again every few seconds.
_MAX_LIVE_ROWS = 10_000


@page("/usage")
async def show(ctx: PageContext) -> Page:
    today = datetime.now(UTC).date()
    values: dict[str, Any] = {"groupings": _GROUPINGS, "ranges": _ranges(today), "problem": None}
    try:
        query = _query(ctx, today)
        values |= await ctx.fleet.database.read(_report, query, ctx.paging)
    except InvalidRequest as error:
        # The filters stay, since a date is often wrong while it is being typed.
        filters = {name: ctx.query.get(name, "") for name in ("from", "to", "by")}
        return Page("usage.html", values | {"problem": _plain(error), "filters": filters, "names": {}}, 400)
    filters = {"from": query.first_day or "", "to": query.last_day or "", "by": ",".join(query.by)}
    values |= {"filters": filters, "export": url("/ui/usage/export", **filters, key=query.key, model=query.model)}
    return Page("usage.html", values, live=None if values["is_live"] else KEEPALIVE_URL)


@download("/usage/export")
async def export(ctx: PageContext) -> Response[str]:
    query = _query(ctx, datetime.now(UTC).date())
    rows = await ctx.fleet.database.read(key_usage.report, query)
    # Without the mark, Excel reads the file in the system's legacy encoding.
    return csv_response("\N{BYTE ORDER MARK}" + await asyncio.to_thread(to_csv, rows, query.by))


def _query(ctx: PageContext, today: date) -> UsageQuery:
    """Its range always has both ends."""
    given = ctx.query.get
    query = read_query(given("by") or "key", given("from"), given("to"), given("key"), given("model"))
    last = query.last_day or max(str(today), query.first_day or "")
    first = query.first_day or str(date.fromordinal(max(date.fromisoformat(last).toordinal() - _DEFAULT_DAYS + 1, 1)))
    return replace(query, by=query.by or ("key",), first_day=first, last_day=last)


def _plain(error: InvalidRequest) -> str:
    label = {"from": "From", "to": "To", "by": "Grouping"}.get(error.param or "")
    return error.message.replace(f"Bad {error.param}:", f"Check “{label}”:")


def _ranges(today: date) -> dict[str, dict[str, str]]:
    end_of_last_month = today - timedelta(today.day)
    ranges = {
        "7 days": (today - timedelta(6), today),
        f"{_DEFAULT_DAYS} days": (today - timedelta(_DEFAULT_DAYS - 1), today),
        "This month": (today.replace(day=1), today),
        "Last month": (end_of_last_month.replace(day=1), end_of_last_month),
    }
    return {name: {"from": str(first), "to": str(last)} for name, (first, last) in ranges.items()}


def _report(tx: Transaction, query: UsageQuery, paging: Paging) -> dict[str, Any]:
    rows = key_usage.report(tx, query)
    rows.sort(key=lambda row: (row.day or "", usage_charts.tokens_of(row)), reverse=True)
    series: Dimension = next((name for name in query.by if name != "day"), "key")
    daily = key_usage.report(tx, replace(query, by=(series, "day")))
    first, last = (date.fromisoformat(str(day)) for day in (query.first_day, query.last_day))
    pairs = key_usage.report(tx, UsageQuery(("key", "model"), query.first_day, query.last_day))
    paging = paging.within(len(rows))
    return {
        "by": query.by,
        "rows": rows[paging.offset : paging.offset + paging.size],
        "paging": paging,
        "total": len(rows),
        "sums": UsageCounts(*(sum(getattr(row, name) for row in rows) for name in UsageCounts.__struct_fields__)),
        "series_by": series,
        "charts": usage_charts.draw(daily, series, first, last) if daily else [],
        "names": {name: sorted({getattr(row, name) for row in pairs}, key=str.casefold) for name in ("key", "model")},
        "is_live": len(rows) + len(daily) + len(pairs) <= _MAX_LIVE_ROWS,
    }
