"""`corral plan`, `corral apply` and `corral export`"""

import os
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import click
import msgspec

from corral.app import fleet_paths
from corral.app.commands.client import Client, Command, wait_option, with_client
from corral.app.commands.diffs import as_markdown, describe_diff
from corral.app.commands.errors import ApiCommand, CommandError
from corral.app.commands.output import follow_hint
from corral.domain.declarations import check_slug
from corral.domain.decoding import InvalidValue
from corral.fleetfile import export as exporting
from corral.fleetfile import reading, tree
from corral.fleetfile.format import ENVELOPE_TYPE, Envelope, File
from corral.fleetfile.problems import InvalidFleet

DRIFT_EXIT_CODE = 2
_ENVELOPE = {"Content-Type": ENVELOPE_TYPE}


def _checked_owner(_context: click.Context, _parameter: click.Parameter, owner: str | None) -> str | None:
    try:
        return owner if owner is None else check_slug(owner)
    except InvalidValue as error:
        raise click.BadParameter(error.problem) from None


owner_option = click.option(
    "--owner", metavar="TEAM", callback=_checked_owner, help="The team whose part of the fleet this is."
)
_paths = click.argument("paths", nargs=-1, type=click.Path(path_type=Path, allow_dash=True))


class SavedPlan(msgspec.Struct, forbid_unknown_fields=True):
    version: str
    owner: str | None
    prune: bool
    adopt: bool
    files: tuple[File, ...]


class _PlanCommand(ApiCommand):
    usage_exit_code = 1


def _planning_options(command: Command) -> Command:
    for add_option in (
        click.option("--adopt", is_flag=True, help="Take over listed workers that came by hand or from another owner."),
        click.option(
            "--prune",
            is_flag=True,
            help="Remove what this owner's earlier files declared and these do not list. Workers are drained first.",
        ),
        owner_option,
    ):
        command = add_option(command)
    return command


def applying_options(command: Command) -> Command:
    for add_option in (
        wait_option,
        click.option("--message", "-m", help="Kept in the history. For example, the commit."),
        click.option(
            "--allow-outage", is_flag=True, help="Prune and move aliases without waiting for new workers to serve."
        ),
        click.option("--dry-run", is_flag=True, help="Show the difference, and change nothing."),
    ):
        command = add_option(command)
    return command


@click.command(cls=_PlanCommand)
@with_client
@_paths
@_planning_options
@click.option("--markdown", is_flag=True, help="Print Markdown, for a pull request.")
@click.option("--out", type=click.Path(path_type=Path, dir_okay=False), help="Save the plan, for `apply --plan`.")
def plan(client: Client, paths: Sequence[Path], markdown: bool, out: Path | None, **options: Any) -> None:
    """Show how the fleet differs from the files and folders in PATHS. A viewer's key will do.

    Exits 0 if it matches, 2 if it differs, and 1 on any error.
    """
    if markdown and client.as_json:
        raise click.UsageError("Give --json or --markdown, not both")
    files = _read(paths)
    planned = client.call("POST", "/fleet/plan", msgspec.to_builtins(Envelope(files=files)), _ENVELOPE, **options)
    if out:
        try:
            out.write_bytes(msgspec.json.encode(SavedPlan(planned["version"], files=files, **options)))
        except OSError as error:
            raise CommandError(f"Cannot write {out}: {error.strerror}", "invalid_plan") from None
    diff = planned["diff"]
    client.show(planned, lambda: as_markdown(diff, options["owner"]) if markdown else describe_diff(diff))
    if planned["has_drift"]:
        raise click.exceptions.Exit(DRIFT_EXIT_CODE)


@click.command(cls=ApiCommand)
@with_client
@_paths
@_planning_options
@click.option(
    "--plan",
    "plan_path",
    type=click.Path(path_type=Path, exists=True, dir_okay=False),
    help="Apply a saved plan, unless the fleet has changed since.",
)
@applying_options
def apply(
    client: Client,
    paths: Sequence[Path],
    plan_path: Path | None,
    owner: str | None,
    prune: bool,
    adopt: bool,
    **options: Any,
) -> None:
    """Make the fleet match the YAML or JSON files and folders in PATHS; - reads standard input.

    With --wait it succeeds only once the listed workers serve.
    """
    if plan_path and (paths or owner or prune or adopt):
        raise click.UsageError("A saved plan has its own files, --owner, --prune and --adopt")
    # A missing file was always a usage error.
    for path in paths:
        click.Path(exists=True, allow_dash=True).convert(path, None, None)
    saved = _load_plan(plan_path) if plan_path else SavedPlan("", owner, prune, adopt, _read(paths))
    body = msgspec.to_builtins(Envelope(variables_for(saved.files), files=saved.files))
    headers = _ENVELOPE | ({"If-Match": f'"{saved.version}"'} if plan_path else {})
    chosen = {"owner": saved.owner, "prune": saved.prune, "adopt": saved.adopt}
    run_apply(client, lambda **query: client.call("PUT", "/fleet", body, headers, **chosen, **query), **options)


@click.command(cls=ApiCommand)
@with_client
@owner_option
def export(client: Client, owner: str | None) -> None:
    """Print the fleet as a fleet file. Applying that file changes nothing."""
    document = client.call("GET", "/fleet", owner=owner)
    client.show(document, lambda: exporting.to_yaml(document).rstrip())


def run_apply(client: Client, send: Callable[..., Any], **query: Any) -> None:
    applied = send(**query)
    if not (query["wait"] and client.as_json) or query["dry_run"]:
        client.show(applied, lambda: describe_diff(applied["diff"]))
    if query["dry_run"]:
        client.remark("This was a dry run: nothing has changed.")
    elif query["wait"]:
        job = applied["job_id"] and client.wait(applied["job_id"], lambda job: _final_state(applied, job))
        if client.as_json or job:
            client.show(_final_state(applied, job), lambda: "Applied.")
    elif applied["job_id"]:
        client.remark(f"Accepted. {follow_hint(applied['job_id'])}")


def variables_for(files: Sequence[File]) -> dict[str, str]:
    """This shell's values of the variables that the files name. The server reports what is wrong with a file."""
    with suppress(InvalidFleet):
        return {name: os.environ[name] for name in reading.read_files(files).variables() if name in os.environ}
    return {}


def _final_state(applied: dict[str, Any], job: dict[str, Any] | None) -> dict[str, Any]:
    return applied | {"state": job["state"] if job else "succeeded", "job": job}


def _read(paths: Sequence[Path]) -> tuple[File, ...]:
    if not paths:
        raise click.UsageError("Name a fleet file, or a folder of them")
    return tuple(fleet_paths.read(paths))


def _load_plan(path: Path) -> SavedPlan:
    try:
        with path.open("rb") as file:
            return msgspec.json.decode(file.read(2 * tree.MAX_BYTES), type=SavedPlan)
    except (OSError, msgspec.DecodeError) as error:
        raise CommandError(f"{path} is not a plan from `corral plan --out`: {error}", "invalid_plan") from None
