"""`corral run`, `corral workflows` and `corral notifications`"""

from typing import Any
from urllib.parse import quote

import click

from corral.app.commands.client import Client, ListingGroup, wait_option, with_client, without_nulls
from corral.app.commands.errors import ApiCommand
from corral.app.commands.output import table
from corral.app.commands.worker_tables import show_dry_run
from corral.app.commands.workers import confirm_warning, find_worker, parse_pairs, parse_selector, report_bulk_job


@click.command(cls=ApiCommand)
@with_client
@click.argument("workflow")
@click.option("--pool", help="Only this pool's workers.")
@click.option(
    "--selector", "--label", "labels", multiple=True, metavar="NAME=VALUE", help="Only those with this label."
)
@click.option("--worker", "workers", multiple=True, help="Only this worker, by its URL or id. May be repeated.")
@click.option(
    "--max-unavailable", type=int, help="How many at once, counting all that are not ready.  [default: one by one]"
)
@click.option("--param", "params", multiple=True, metavar="NAME=VALUE", help="Passed to its hooks. May be repeated.")
@click.option("--dry-run", is_flag=True, help="Show the workers that it would run on.")
@click.option("--yes", "-y", is_flag=True, help="Do not ask before draining a model's last worker.")
@wait_option
def run(
    client: Client,
    labels: tuple[str, ...],
    workers: tuple[str, ...],
    params: tuple[str, ...],
    dry_run: bool,
    yes: bool,
    wait: bool,
    **fields: Any,
) -> None:
    """Run a declared WORKFLOW on the selected workers, or on all. It stops at the first that fails."""
    request = without_nulls(fields | {"worker_ids": [find_worker(client, worker) for worker in workers] or None})
    request |= {"labels": parse_selector(labels), "params": parse_pairs(params, "--param")}
    if dry_run:
        show_dry_run(client, client.call("POST", "/jobs", request, dry_run=True))
        return
    if not yes:
        confirm_warning(lambda: client.call("POST", "/jobs", request, dry_run=True)["warning"])
    report_bulk_job(client, client.call("POST", "/jobs", request), request["workflow"], wait)


@click.group(cls=ListingGroup)
def workflows() -> None:
    """List, show and remove workflows. `corral apply` declares them."""


@workflows.command("list")
@with_client
def list_workflows(client: Client) -> None:
    """List the workflows, built in and declared."""
    listing = client.call("GET", "/workflows")
    rows = [("NAME", "KIND", "STEPS", "DESCRIPTION")]
    for one in listing["workflows"]:
        kind = "declared" if not one["builtin"] else "built in, with added steps" if one["declared"] else "built in"
        rows.append((one["name"], kind, str(len(one["steps"])), one["description"]))
    client.show(listing, lambda: table(rows))


@workflows.command("get")
@with_client
@click.argument("name")
def get_workflow(client: Client, name: str) -> None:
    """Show a workflow's steps, in the order in which they run."""
    found = client.call("GET", f"/workflows/{quote(name, safe='')}")
    rows = [("STEP", "KIND", "RETRIES", "DESCRIPTION")]
    for section, prefix in (("steps", ""), ("on_failure", "on failure: ")):
        rows += [(prefix + s["name"], s["kind"], s["retries"], s["description"]) for s in found[section]]
    client.show(found, lambda: table(rows))


@workflows.command("remove")
@with_client
@click.argument("name")
def remove_workflow(client: Client, name: str) -> None:
    """Remove a declared workflow, or the steps that were added to a built-in one."""
    client.call("DELETE", f"/workflows/{quote(name, safe='')}")
    client.show({"removed": name}, lambda: f"The declaration of {name} was removed")


@click.group(cls=ListingGroup)
def notifications() -> None:
    """List and remove the receivers of events. `corral apply` declares them."""


@notifications.command("list")
@with_client
def list_notifications(client: Client) -> None:
    """List the receivers, each with its backlog."""
    listing = client.call("GET", "/notifications")
    rows = [("NAME", "EVENTS", "FORMAT", "BACKLOG", "NOTE")]
    rows += [
        (n["name"], ", ".join(n["events"]), n["format"], n["backlog"], n["last_error"])
        for n in listing["notifications"]
    ]
    client.show(listing, lambda: table(rows) if listing["total"] else "No notifications are declared.")


@notifications.command("remove")
@with_client
@click.argument("name")
def remove_notification(client: Client, name: str) -> None:
    """Remove a receiver, and drop its backlog."""
    client.call("DELETE", f"/notifications/{quote(name, safe='')}")
    client.show({"removed": name}, lambda: f"The notification {name} was removed")
