"""`corral history` and `corral rollback`"""

from typing import Any

import click

from corral.app.commands.client import Client, with_client
from corral.app.commands.diffs import describe_diff
from corral.app.commands.errors import ApiCommand
from corral.app.commands.fleet import applying_options, owner_option, run_apply, variables_for
from corral.app.commands.listing import Item, Listing
from corral.app.commands.output import local_time, one_line, table
from corral.fleetfile.format import File


def _row(one: Item) -> tuple[Any, ...]:
    changes = (f"rollback to {one['rollback_to']}: " if one["rollback_to"] else "") + (one["summary"] or "none")
    subject = (one["message"] or "").partition("\n")[0]
    return one["number"], local_time(one["at"]), one["owner"], one["actor"], one["state"], changes, subject


_APPLIES = Listing("/fleet/history", "applies", ("NUMBER", "AT", "OWNER", "BY", "STATE", "CHANGES", "MESSAGE"), _row)


@click.command(cls=ApiCommand)
@with_client
@click.argument("number", type=click.IntRange(min=1), required=False)
@owner_option
@click.option("--files", "shows_files", is_flag=True, help="Print that apply's files, as one that can be applied.")
@click.option("--limit", default=20, show_default=True)
@click.option("--offset", default=0)
def history(client: Client, number: int | None, shows_files: bool, **query: Any) -> None:
    """List the applies, newest first, or show what the one with this NUMBER changed."""
    if number is None:
        if shows_files:
            raise click.UsageError("--files needs the NUMBER of an apply")
        _APPLIES.show(client, query, "Nothing has been applied.", watch=False)
        return
    found = client.call("GET", f"/fleet/history/{number}")
    changes = f"{table([_APPLIES.headings, _row(found)])}\n\n{describe_diff(found['diff'])}"
    client.show(found, lambda: _as_one_file(found["files"]) if shows_files else changes)


@click.command(cls=ApiCommand)
@with_client
@click.argument("number", type=click.IntRange(min=1), required=False)
@owner_option
@applying_options
def rollback(client: Client, number: int | None, owner: str | None, **options: Any) -> None:
    """Go back to the apply with this NUMBER, or else undo the owner's last change. What was added since is pruned."""
    if number:
        target = client.call("GET", f"/fleet/history/{number}")
    else:
        target = client.call("GET", "/fleet/history/previous", owner=owner)
    if owner not in (None, target["owner"]):
        raise click.UsageError(f"The apply {number} is not one of {owner}")
    said = f" ({one_line(target['message'])})" if target["message"] else ""
    client.remark(f"Going back to the apply {target['number']} of {local_time(target['at'])}{said}")
    body = {"variables": variables_for([File(one["name"], one["text"].encode()) for one in target["files"]])}
    path = f"/fleet/history/{target['number']}/rollback"
    run_apply(client, lambda **query: client.call("POST", path, body, **query), **options)


def _as_one_file(files: list[Item]) -> str:
    texts = [(f"--- # {one['name']}\n" if len(files) > 1 else "") + one["text"] for one in files]
    return "\n".join(text.removesuffix("\n") for text in texts)
