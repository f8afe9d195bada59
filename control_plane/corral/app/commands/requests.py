"""`corral requests` and `corral queues`"""

from typing import Any
from urllib.parse import quote

import click
import msgspec

from corral.app.commands.client import Client, with_client
from corral.app.commands.errors import ApiCommand
from corral.app.commands.listing import Listing, filter_option
from corral.app.commands.output import local_time, table
from corral.domain.keys import PRIORITY_CLASSES
from corral.domain.request_phases import phases
from corral.domain.request_records import RequestRecord

_REQUESTS = Listing(
    "/requests",
    "requests",
    ("ID", "AT", "KEY", "MODEL", "STATUS", "ERROR", "QUEUED", "FIRST TOKEN", "IN ALL", "TRIES"),
    lambda one: (
        one["id"],
        local_time(one["at"]),
        *(one[name] for name in ("key", "model", "status", "error")),
        *(_secs(one[name]) for name in ("queue_secs", "first_token_secs", "duration_secs")),
        len(one["tries"]),
    ),
)


@click.command(cls=ApiCommand)
@with_client
@click.argument("request_id", metavar="[ID]", required=False)
@click.option("--key", help="Only those of the key of this name.")
@click.option("--model", help="Only this model's.")
@filter_option("--status", ("failed", "slow", "4xx", "5xx"), "Only those with a status such as 502, or of a kind")
@click.option("--limit", default=20, show_default=True)
@click.option("--offset", default=0)
def requests(client: Client, request_id: str | None, limit: int, offset: int, **filters: Any) -> None:
    """List recent failed and slow requests, or show where one's time went. ID is its X-Request-Id."""
    is_filtered = any(filters.values())
    if request_id is None:
        empty = "No requests match." if is_filtered else "No recent request has failed or been slow."
        _REQUESTS.show(client, filters | {"limit": limit, "offset": offset}, empty, watch=False)
    elif is_filtered:
        raise click.UsageError("Give an ID or filters, not both")
    elif not request_id.strip("/ "):
        raise click.BadParameter("give the X-Request-Id of a response", param_hint="ID")
    else:
        record = client.call("GET", f"/requests/{quote(request_id.strip(), errors='replace')}")
        client.show(record, lambda: _describe(msgspec.convert(record, RequestRecord)))


@click.command(cls=ApiCommand)
@with_client
def queues(client: Client) -> None:
    """Show how many of each model's requests run, and how many wait in each class."""
    listing, columns = client.call("GET", "/queues"), ("model", "running", *PRIORITY_CLASSES)
    rows = [[name.upper() for name in columns], *([one[name] for name in columns] for one in listing["queues"])]
    client.show(listing, lambda: table(rows) if listing["queues"] else "No request is running or waiting.")


def _describe(record: RequestRecord) -> str:
    prompt = f"{record.prompt_tokens:,}, of which {record.cached_tokens:,} cached"
    facts = [
        ("Request", record.id),
        ("Arrived", f"{local_time(record.at.isoformat())}, at {record.router}, for {record.path}"),
        ("Caller", f"{record.key} ({record.priority})"),
        *([("Route", record.route)] if record.route else []),
        ("Model", record.model),
        ("Status", f"{record.status} {record.error or ''}"),
        ("Prompt tokens", prompt if record.prompt_tokens else "not reported"),
        ("Output tokens", f"{record.output_tokens:,}"),
        ("First token", _secs(record.first_token_secs)),
        ("In all", _secs(record.duration_secs)),
        *((" ", f"{_secs(phase.secs)} {phase.name}") for phase in phases(record)),
    ]
    tries = [
        (
            number,
            ", ".join(dict.fromkeys(filter(None, (one.worker, *one.workers)))),
            _secs(one.started_secs),
            _secs(one.duration_secs),
            one.status,
            ": ".join(filter(None, (one.error, one.reason))),
        )
        for number, one in enumerate(record.tries, 1)
    ]
    headings = ("TRY", "WORKER", "BEGAN AFTER", "TOOK", "STATUS", "ERROR")
    return f"{table(facts)}\n\n{table([headings, *tries]) if tries else 'It reached no worker.'}"


def _secs(secs: float | None) -> str | None:
    return f"{secs:.3f} s" if secs else None
