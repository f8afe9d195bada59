"""`corral keys`"""

import re
from typing import Any

import click

from corral.app.commands.client import Client, ListingGroup, only_match, with_client
from corral.app.commands.output import local_time, short, table, warn
from corral.domain.keys import KEY_ROLES

_UNIT_SECS = {"s": 1, "m": 60, "h": 3600, "d": 86_400}


@click.group(cls=ListingGroup)
def keys() -> None:
    """List, create and revoke keys. A KEY is its name, its id, or a prefix of its id."""


@keys.command("list")
@with_client
def list_keys(client: Client) -> None:
    """List the keys."""
    listing = client.call("GET", "/keys")
    rows = [("ID", "NAME", "ROLE", "MODELS", "STATE", "EXPIRES", "MADE BY")]
    for key in listing["keys"]:
        expiry, models = key["expires_at"] and local_time(key["expires_at"]), ", ".join(key["models"])
        rows.append((short(key["id"]), key["name"], key["role"], models, key["state"], expiry, key["created_by"]))
    empty = "No keys yet. Make one with `corral keys create NAME --role ROLE`."
    client.show(listing, lambda: table(rows) if listing["total"] else empty)


@keys.command()
@with_client
@click.argument("name")
@click.option("--role", type=click.Choice(KEY_ROLES, case_sensitive=False), required=True)
@click.option("--model", "models", multiple=True, help="Limit an inference key to this model. May be repeated.")
@click.option("--expires-in", metavar="TIME", help="Such as 90m, 12h or 30d.  [default: never]")
def create(client: Client, expires_in: str | None, **request: Any) -> None:
    """Create a key, and print it. It cannot be shown again."""
    request["expires_in_secs"] = None if expires_in is None else _secs(expires_in)
    created = client.call("POST", "/keys", request)
    click.echo(f"The {created['role']} key {created['name']!r}, shown only this once:", err=True)
    client.show(created, lambda: created["key"])
    warn(created["warning"])


@keys.command()
@with_client
@click.argument("key")
def revoke(client: Client, key: str) -> None:
    """Revoke a key, on every router."""
    listed = client.call("GET", "/keys")["keys"]
    # A name can be reused once its key is revoked or expired, so the newest key with it is meant.
    named = [found["id"] for found in listed if found["name"].casefold() == key.strip().casefold()][-1:]
    ids = named or [found["id"] for found in listed if key and found["id"].startswith(key)]
    revoked = client.call("DELETE", f"/keys/{only_match(ids, key, 'key')}")
    client.show(revoked, lambda: f"The key {revoked['name']!r} is revoked")


def _secs(time: str) -> float:
    found = re.fullmatch(r"([0-9]+(?:\.[0-9]+)?) *([smhd])", time.strip().lower())
    if not found:
        raise click.BadParameter(f"{time!r} is not a time such as 90m, 12h or 30d", param_hint="--expires-in")
    return float(found[1]) * _UNIT_SECS[found[2]]
