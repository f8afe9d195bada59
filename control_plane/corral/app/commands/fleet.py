"""`corral apply` and `corral export`"""

import json
import os
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, BinaryIO

import click
import msgspec

from corral.app.commands.client import Client, wait_option, with_client
from corral.app.commands.output import follow_hint
from corral.fleetfile import export as exporting
from corral.fleetfile import reading, tree
from corral.fleetfile.format import ENVELOPE_TYPE, Envelope
from corral.fleetfile.problems import InvalidFleet

_SIGNS = {"add": "+", "change": "~", "remove": "-"}


@click.command()
@with_client
@click.argument("file", type=click.File("rb"))
@click.option("--dry-run", is_flag=True, help="Show the difference, and change nothing.")
@click.option(
    "--prune",
    is_flag=True,
    help="Remove what earlier files declared and FILE does not list. Workers are drained first.",
)
@click.option("--allow-outage", is_flag=True, help="Prune and move aliases without waiting for new workers to serve.")
@wait_option
def apply(client: Client, file: BinaryIO, dry_run: bool, prune: bool, allow_outage: bool, wait: bool) -> None:
    """Make the fleet match FILE, which is YAML or JSON; - reads standard input."""
    data = file.read(tree.MAX_BYTES + 1)
    envelope = msgspec.to_builtins(Envelope(data, _key_variables(data)))
    query = {"dry_run": dry_run, "prune": prune, "allow_outage": allow_outage or None}
    applied = client.call("PUT", "/fleet", envelope, content_type=ENVELOPE_TYPE, **query)
    client.show(applied, lambda: "\n".join(describe_diff(applied["diff"])))
    if dry_run:
        client.remark("This was a dry run: nothing has changed.")
    elif applied["job_id"] and wait:
        client.wait(applied["job_id"], show_failed=False)
        client.remark("Applied.")
    elif applied["job_id"]:
        client.remark(f"Accepted. {follow_hint(applied['job_id'])}")


@click.command()
@with_client
def export(client: Client) -> None:
    """Print the fleet as a fleet file. Applying that file changes nothing."""
    document = client.call("GET", "/fleet")
    client.show(document, lambda: exporting.to_yaml(document).rstrip())


def describe_diff(diff: dict[str, Any]) -> Iterator[str]:
    for worker in diff["added"]:
        given = ", ".join(f"{name}: {_shown(change['new'])}" for name, change in worker["fields"].items())
        yield f"+ {worker['url']}" + (f"  ({given})" if given else "")
    changed = [(worker["url"], worker) for worker in diff["changed"]]
    for name, item in changed + [(f"model {model['id']}", model) for model in diff["models"]]:
        yield f"~ {name}"
        yield from (f"    {f}: {_shown(c['old'])} -> {_shown(c['new'])}" for f, c in item["fields"].items())
    for noun in ("workflow", "notification"):
        for item in diff.get(f"{noun}s", ()):  # older servers do not send these
            yield f"{_SIGNS[item['action']]} {noun} {item['id']}"
            for name, change in item["fields"].items():
                old = "" if item["action"] == "add" else f"{_shown(change['old'])} -> "
                yield f"    {name}: {old}{_shown(change['new'])}"
    yield from (f"- {worker['url']}" for worker in diff["removed"])
    yield from (f"? {worker['url']} is no longer listed; --prune would remove it" for worker in diff["unlisted"])
    yield summarize_diff(diff)
    if diff["warning"]:
        yield f"Warning: {diff['warning']}"


def summarize_diff(diff: dict[str, Any]) -> str:
    added, changed, removed, models = (len(diff[name]) for name in ("added", "changed", "removed", "models"))
    others = {"Models": models, **{name.title(): len(diff.get(name, ())) for name in ("workflows", "notifications")}}
    if not (added or changed or removed or any(others.values())):
        return f"No changes; {diff['unchanged']} worker(s) already match."
    workers = f"Workers: {added} to add, {changed} to change, {removed} to remove, {diff['unchanged']} unchanged."
    return workers + "".join(f" {name}: {count} to change." for name, count in others.items() if count)


def _key_variables(data: bytes) -> dict[str, str]:
    """This shell's values of the variables that the file names. The server reports what is wrong with a file."""
    with suppress(InvalidFleet):
        return {name: os.environ[name] for name in reading.read_file(data).variables() if name in os.environ}
    return {}


def _shown(value: Any) -> str:
    return "(none)" if value is None else value if isinstance(value, str) else json.dumps(value)
