"""`corral usage`"""

from typing import Any

import click

from corral.app.commands.client import Client, with_client
from corral.app.commands.errors import ApiCommand
from corral.app.commands.output import table
from corral.domain.key_usage import DIMENSIONS

_COUNTS = {
    "requests": "REQUESTS",
    "prompt_tokens": "PROMPT TOKENS",
    "cached_tokens": "CACHED",
    "output_tokens": "OUTPUT TOKENS",
    "estimated_requests": "ESTIMATED REQUESTS",
}


@click.command(cls=ApiCommand)
@with_client
@click.option("--by", multiple=True, metavar="NAMES", help="Any of key, model and day, with commas.  [default: all]")
@click.option("--from", "first", metavar="DAY", help="The first day, such as 2027-01-01.")
@click.option("--to", "last", metavar="DAY", help="The last day, which is included.")
@click.option("--key", help="Only the key of this name.")
@click.option("--model", help="Only this model.")
@click.option("--csv", "as_csv", is_flag=True, help="Print CSV.")
def usage(
    client: Client, by: tuple[str, ...], first: str | None, last: str | None, as_csv: bool, **filters: Any
) -> None:
    """Show requests and tokens by key, model and day in UTC."""
    if as_csv and client.as_json:
        raise click.UsageError("Give --csv or --json, not both")
    query = {"by": ",".join(by or DIMENSIONS), "from": first, "to": last, **filters}
    if as_csv:
        click.echo(client.download("/usage", format="csv", **query), nl=False)
        return
    report = client.call("GET", "/usage", **query)
    empty = "No usage matches." if first or last or any(filters.values()) else "No usage yet."
    client.show(report, lambda: _table(report["usage"]) if report["usage"] else empty)


def _table(rows: list[dict[str, Any]]) -> str:
    names = [name for name in DIMENSIONS if name in rows[0]]
    lines = [[*map(str.upper, names), *_COUNTS.values()]]
    lines += [[*(row[name] for name in names), *(f"{row[count]:,}" for count in _COUNTS)] for row in rows]
    if len(rows) > 1:
        sums = (f"{sum(row[count] for row in rows):,}" for count in _COUNTS)
        lines.append(["TOTAL", *" " * (len(names) - 1), *sums])
    return table(lines)
