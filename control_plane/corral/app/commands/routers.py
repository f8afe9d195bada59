"""`corral routers`"""

import click

from corral.app.commands.client import Client, ListingGroup, only_match, with_client
from corral.app.commands.output import short, table


@click.group(cls=ListingGroup)
def routers() -> None:
    """List routers, and dismiss dead ones."""


@routers.command("list")
@with_client
def list_routers(client: Client) -> None:
    """List the routers."""
    listing = client.call("GET", "/routers")
    rows = [("ID", "ADDRESS", "LEASE", "REVISION", "IN FLIGHT")]
    for router in listing["routers"]:
        lease, revision = "live" if router["live"] else "silent", f"{router['revision']} of {listing['revision']}"
        rows.append((short(router["id"]), router["address"], lease, revision, router["in_flight"]))
    client.show(listing, lambda: table(rows) if listing["total"] else "No routers.")


@routers.command()
@with_client
@click.argument("router")
def dismiss(client: Client, router: str) -> None:
    """Declare a silent ROUTER dead, by a prefix of its id, so that drains no longer wait for it."""
    listed = client.call("GET", "/routers")["routers"]
    ids = [found["id"] for found in listed if router and found["id"].startswith(router)]
    dismissed = client.call("DELETE", f"/routers/{only_match(ids, router, 'router')}")
    client.show(dismissed, lambda: f"The router at {dismissed['address']} was dismissed")
