"""`corral models`"""

from typing import Any
from urllib.parse import quote

import click

from corral.app.commands.client import Client, ListingGroup, with_client
from corral.app.commands.listing import Item, Listing, watch_option
from corral.app.commands.output import field_table


def _row(model: Item) -> tuple[Any, ...]:
    workers = ", ".join(f"{one['ready']}/{one['total']} {role}" for role, one in model["topology"].items())
    policies = ", ".join(dict.fromkeys(model["policy"].values()))
    status = "ready" if model["ready"] else "not_ready"
    return model["id"], status, workers, policies, ", ".join(model["aliases"]), model["reason"]


_MODELS = Listing("/models", "models", ("MODEL", "STATUS", "READY WORKERS", "POLICY", "ALIASES", "NOTE"), _row)


@click.group(cls=ListingGroup)
def models() -> None:
    """List and show the models. A MODEL is its id or an alias."""


@models.command("list")
@with_client
@watch_option
def list_models(client: Client, watch: bool) -> None:
    """List the models, with their ready workers."""
    _MODELS.show(client, {}, "No models yet. Add a worker with `corral workers add URL`.", watch=watch)


@models.command()
@with_client
@click.argument("model")
def get(client: Client, model: str) -> None:
    """Show one model."""
    info = client.call("GET", f"/models/{quote(model)}")
    client.show(info, lambda: field_table(info))
