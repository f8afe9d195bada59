"""`corral routes`"""

import re
from typing import Any
from urllib.parse import quote

import click

from corral.app.commands.client import Client, ListingGroup, with_client
from corral.app.commands.listing import Item, Listing
from corral.app.commands.output import one_line, table, warn


def _percent(share: float | None) -> str | None:
    return None if share is None else f"{share * 100:.3g}%"


def _row(route: Item) -> tuple[Any, ...]:
    status = "hidden" if route["hidden_by"] else "ready" if route["ready"] else "not_ready"
    split = ", ".join(f"{target}={weight}" for target, weight in route["split"].items())
    live = ", ".join(f"{model['id']} {_percent(model['share'])}" for model in route["models"] if model["requests"])
    note = f"its requests go to the model {route['hidden_by']}" if route["hidden_by"] else route["reason"]
    return route["name"], status, split, ", ".join(route["fallback"]), live, note


_ROUTES = Listing("/routes", "routes", ("ROUTE", "STATUS", "SPLIT", "FALLBACK", "LAST 5 MIN", "NOTE"), _row)


@click.group(cls=ListingGroup)
def routes() -> None:
    """List, show, set and remove routes: names that split their requests between models."""


@routes.command("list")
@with_client
def list_routes(client: Client) -> None:
    """List the routes, with each model's share of the last 5 minutes."""
    _ROUTES.show(client, {}, "No routes yet. Add one with `corral routes set NAME MODEL=WEIGHT`.", watch=False)


@routes.command()
@with_client
@click.argument("name")
def get(client: Client, name: str) -> None:
    """Show one route, and the models behind it."""
    route = client.call("GET", _path(name))
    client.show(route, lambda: _describe(route))


@routes.command("set")
@with_client
@click.argument("name")
@click.argument("split", nargs=-1, required=True, metavar="MODEL[=WEIGHT]...")
@click.option("--fallback", multiple=True, metavar="MODEL", help="For when a model is down or full. May be repeated.")
def set_route(client: Client, name: str, split: tuple[str, ...], fallback: tuple[str, ...]) -> None:
    """Add a route, or replace one with its fallbacks. A weight that is left out is 1."""
    weights = dict(map(_parse_side, split))
    if len(weights) < len(split):
        raise click.UsageError("A model is given twice")
    route = client.call("PUT", _path(name), {"split": weights, "fallback": fallback})
    warn(route.get("warning"))
    client.show(route, lambda: _describe(route))


@routes.command()
@with_client
@click.argument("name")
def remove(client: Client, name: str) -> None:
    """Remove a route."""
    removed = client.call("DELETE", _path(name))
    warn(removed.get("warning"))
    client.show(removed, lambda: f"The route {one_line(name)} was removed")


def _path(name: str) -> str:
    if not name.strip("/"):
        raise click.UsageError("The route's name is empty")
    return f"/routes/{quote(name)}"


def _parse_side(side: str) -> tuple[str, int | float]:
    model, has_weight, weight = side.rpartition("=")
    if not has_weight:
        return side, 1
    if not re.fullmatch(r"[0-9]{1,9}|[0-9]{0,9}\.[0-9]+", weight):
        raise click.UsageError(f"The weight in {side!r} must be a number of 0 or more, as in {model}=95")
    return model, int(weight) if weight.isdecimal() else float(weight)


def _describe(route: Item) -> str:
    rows: list[tuple[Any, ...]] = [("MODEL", "STATUS", "DECLARED", "LAST 5 MIN", "REQUESTS", "NOTE")]
    for one in route["models"]:
        shares = _percent(one["declared_share"]), _percent(one["share"])
        rows.append((one["id"], "ready" if one["ready"] else "not_ready", *shares, one["requests"], one["reason"]))
    return f"{table([_ROUTES.headings, _row(route)])}\n\n{table(rows)}"
