"""`corral events`"""

from typing import Any

import click

from corral.app.commands.client import Client, with_client
from corral.app.commands.errors import ApiCommand
from corral.app.commands.listing import Listing, watch_option
from corral.app.commands.output import local_time
from corral.app.commands.workers import find_worker_in_history
from corral.domain.events import EVENT_KINDS

_EVENTS = Listing(
    "/events",
    "events",
    ("AT", "KIND", "BY", "MESSAGE"),
    lambda event: (local_time(event["at"]), event["kind"], event["actor"], event["message"]),
)


@click.command(cls=ApiCommand)
@with_client
@click.option("--kind", type=click.Choice(EVENT_KINDS), metavar="KIND", help="Only this kind, such as job.failed.")
@click.option("--worker", help="Only this worker's events.")
@click.option("--actor", help="Only those caused by the key of this name.")
@click.option("--limit", default=20, show_default=True)
@click.option("--offset", default=0)
@watch_option
def events(client: Client, worker: str | None, watch: bool, **query: Any) -> None:
    """List the events, newest first. --watch prints them oldest first, as they come."""
    query["worker_id"] = worker and find_worker_in_history(client, worker)
    _EVENTS.show(client, query, "No events.", watch=watch)
