"""/usage"""

import asyncio
import csv
import io
from collections.abc import Sequence
from datetime import date
from typing import Annotated, Literal

from litestar import Response, Router, get
from litestar.di import NamedDependency
from litestar.params import FromQuery, QueryParameter
from msgspec import Struct

from corral.domain.errors import InvalidRequest
from corral.domain.key_usage import DIMENSIONS, Dimension, UsageCounts, UsageQuery, UsageRow
from corral.fleet.service import Fleet
from corral.store import key_usage

Text = Annotated[str | None, QueryParameter(max_length=512, pattern=r"^[^\x00]*$")]

_FORMULA_STARTS = ("=", "+", "-", "@")


class UsageList(Struct):
    usage: list[UsageRow]


@get("/", operation_id="get_usage")
async def get_usage(
    fleet: NamedDependency[Fleet],
    by: Annotated[str, QueryParameter(description="Any of key, model and day, with commas.")] = "key,model,day",
    first: Annotated[str | None, QueryParameter(name="from", description="The first day, as YYYY-MM-DD.")] = None,
    last: Annotated[str | None, QueryParameter(name="to", description="The last day, which is included.")] = None,
    key: Text = None,
    model: Text = None,
    format: FromQuery[Literal["json", "csv"]] = "json",
) -> Response[UsageList]:
    """Requests and tokens by key, model and day in UTC, as of about a second ago."""
    query = read_query(by, first, last, key, model)
    rows = await fleet.database.read(key_usage.report, query)
    if format == "json":
        return Response(UsageList(rows))
    return csv_response(await asyncio.to_thread(to_csv, rows, query.by))  # type: ignore[return-value]


def read_query(by: str, first: str | None, last: str | None, key: str | None, model: str | None) -> UsageQuery:
    names = [name.strip().lower() for name in by.split(",") if name.strip()]
    if unknown := [name for name in names if name not in DIMENSIONS]:
        message = f"Bad by: {unknown[0][:100]!r} is not one of {', '.join(DIMENSIONS)}"
        raise InvalidRequest(message, code="invalid_value", param="by")
    first, last = _day(first, "from"), _day(last, "to")
    if first and last and first > last:
        raise InvalidRequest(f"Bad to: {last} is before {first}", code="invalid_value", param="to")
    dimensions = sorted((one for one in DIMENSIONS if one in names), key=names.index)
    return UsageQuery(tuple(dimensions), first, last, key, model)


def to_csv(rows: Sequence[UsageRow], by: Sequence[Dimension]) -> str:
    text = io.StringIO()
    writer = csv.writer(text)
    writer.writerow([*by, *UsageCounts.__struct_fields__])
    for row in rows:
        names = (_as_text(getattr(row, name)) for name in by)
        writer.writerow([*names, *(getattr(row, name) for name in UsageCounts.__struct_fields__)])
    return text.getvalue()


def csv_response(text: str) -> Response[str]:
    return Response(text, media_type="text/csv", headers={"Content-Disposition": 'attachment; filename="usage.csv"'})


def _as_text(name: str) -> str:
    """A spreadsheet would run a name that starts like a formula. Some also start a new cell at a semicolon."""
    return ";".join(f"'{part}" if part.lstrip(' "').startswith(_FORMULA_STARTS) else part for part in name.split(";"))


def _day(text: str | None, param: str) -> str | None:
    try:
        return date.fromisoformat(text.strip()).isoformat() if text else None
    except ValueError:
        raise InvalidRequest(
            f"Bad {param}: give a day, such as 2027-01-31", code="invalid_value", param=param
        ) from None


routes = Router("/usage", tags=["usage"], route_handlers=[get_usage])
