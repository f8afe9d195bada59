"""`corral keys`"""

import re
from functools import wraps
from typing import Any

import click

from corral.app.commands.client import Client, Command, ListingGroup, only_match, with_client, without_nulls
from corral.app.commands.numbers import LimitType, given_limits
from corral.app.commands.output import local_time, short, table, warn
from corral.app.options import FiniteFloat
from corral.domain.keys import KEY_ROLES, PRIORITY_CLASSES

_UNIT_SECS = {"s": 1, "m": 60, "h": 3600, "d": 86_400}
_LIMITS = {
    "requests_per_minute": "requests a minute",
    "tokens_per_minute": "tokens a minute",
    "max_concurrent": "requests at once",
    "tokens_per_month": "tokens a month",
}


@click.group(cls=ListingGroup)
def keys() -> None:
    """List, create, update and revoke keys. A KEY is its name, its id, or a prefix of its id."""


def _limit_options(command: Command) -> Command:
    """Gives the command `settings`: the API's fields for the options that were given."""

    @wraps(command)
    def collecting(client: Client, priority: str | None, weight: float | None, **rest: Any) -> None:
        limits = given_limits(**{name: rest.pop(name) for name in _LIMITS})
        settings = without_nulls({"priority": priority, "weight": weight, "limits": limits or None})
        command(client, settings=settings, **rest)

    classes = click.Choice(PRIORITY_CLASSES, case_sensitive=False)
    options = [
        click.option("--priority", type=classes, help="Its class in the queue. A new key's is standard."),
        click.option(
            "--weight",
            type=FiniteFloat(min=0, min_open=True),
            help="Its share of the queue within its class. A new key's is 1.",
        ),
        *(
            click.option(f"--{name.replace('_', '-')}", type=LimitType(), help=f"Limit on {words}.")
            for name, words in _LIMITS.items()
        ),
    ]
    decorated: Command = collecting
    for add_option in reversed(options):
        decorated = add_option(decorated)
    return decorated


@keys.command("list")
@with_client
def list_keys(client: Client) -> None:
    """List the keys."""
    listing = client.call("GET", "/keys")
    rows: list[tuple[str, ...]] = [
        ("ID", "NAME", "ROLE", "MODELS", "STATE", "EXPIRES", "MADE BY", "PRIORITY", "WEIGHT", "LEFT OF LIMITS")
    ]
    for key in listing["keys"]:
        expiry, models = key["expires_at"] and local_time(key["expires_at"]), ", ".join(key["models"])
        row = short(key["id"]), key["name"], key["role"], models, key["state"], expiry, key["created_by"]
        # Older servers do not send these fields.
        has_limits = "limits" in key and key["role"] != "viewer"
        rows.append(row + ((key["priority"], f"{key['weight']:.10g}", _limits(key)) if has_limits else ("",) * 3))
    empty = "No keys yet. Make one with `corral keys create NAME --role ROLE`."
    client.show(listing, lambda: table(rows) if listing["total"] else empty)


@keys.command()
@with_client
@click.argument("name")
@click.option("--role", type=click.Choice(KEY_ROLES, case_sensitive=False), required=True)
@click.option("--model", "models", multiple=True, help="Limit an inference key to this model. May be repeated.")
@click.option("--expires-in", metavar="TIME", help="Such as 90m, 12h or 30d.  [default: never]")
@_limit_options
def create(client: Client, expires_in: str | None, settings: dict[str, Any], **request: Any) -> None:
    """Create a key, and print it. It cannot be shown again."""
    request["expires_in_secs"] = None if expires_in is None else _secs(expires_in)
    created = client.call("POST", "/keys", request | settings)
    click.echo(f"The {created['role']} key {created['name']!r}, shown only this once:", err=True)
    client.show(created, lambda: created["key"])
    warn(created["warning"])


@keys.command()
@with_client
@click.argument("key")
@_limit_options
@click.option("--no-limits", is_flag=True, help="Remove every limit that is not given here.")
def update(client: Client, key: str, settings: dict[str, Any], no_limits: bool) -> None:
    """Change a key's priority, weight or limits. A limit of `none` removes it."""
    if no_limits:
        settings["limits"] = dict.fromkeys(_LIMITS) | settings.get("limits", {})
    if not settings:
        raise click.UsageError("Give something to change, such as --priority batch or --tokens-per-minute 200000")
    updated = client.call("PATCH", f"/keys/{_find(client, key)}", settings)
    standing = f"the priority {updated['priority']} and the weight {updated['weight']:.10g}"
    limits = f"Left of its limits: {left}" if (left := _limits(updated)) else "It has no limits"
    client.show(updated, lambda: f"The key {updated['name']!r} has {standing}. {limits}")


@keys.command()
@with_client
@click.argument("key")
def revoke(client: Client, key: str) -> None:
    """Revoke a key, on every router."""
    revoked = client.call("DELETE", f"/keys/{_find(client, key)}")
    client.show(revoked, lambda: f"The key {revoked['name']!r} is revoked")


def _find(client: Client, key: str) -> str:
    listed = client.call("GET", "/keys")["keys"]
    # A name can be reused once its key is revoked or expired, so the newest key with it is meant.
    named = [found["id"] for found in listed if found["name"].casefold() == key.strip().casefold()][-1:]
    ids = named or [found["id"] for found in listed if key and found["id"].startswith(key)]
    return only_match(ids, key, "key")


def _limits(key: dict[str, Any]) -> str:
    """A key that is not active has no `remaining`."""
    left = {name: f"{count:,} of " for name, count in key["remaining"].items()}
    limits = ((name, key["limits"][name]) for name in _LIMITS)
    return "; ".join(f"{left.get(name, '')}{limit:,} {_LIMITS[name]}" for name, limit in limits if limit)


def _secs(time: str) -> float:
    found = re.fullmatch(r"([0-9]+(?:\.[0-9]+)?) *([smhd])", time.strip().lower())
    if not found:
        raise click.BadParameter(f"{time!r} is not a time such as 90m, 12h or 30d", param_hint="--expires-in")
    return float(found[1]) * _UNIT_SECS[found[2]]
