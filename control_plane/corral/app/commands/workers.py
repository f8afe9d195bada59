"""`corral workers`"""

import os
import sys
from collections.abc import Callable
from functools import wraps
from typing import Any, get_args

import click

from corral.app.commands.client import (
    Client,
    Command,
    ListingGroup,
    only_match,
    wait_option,
    with_client,
    without_nulls,
)
from corral.app.commands.listing import filter_option, watch_option
from corral.app.commands.numbers import Limit, LimitType, given_limits
from corral.app.commands.output import field_table, follow_hint, is_full_id, short, warn
from corral.app.commands.worker_tables import WORKERS, show_dry_run
from corral.domain.address import parse_address
from corral.domain.errors import InvalidRequest
from corral.domain.specs import ROLES
from corral.domain.workers import Status

_OUTCOMES = {"drain": "is drained and safe to stop", "remove": "was removed", "update": "was updated"}


@click.group(cls=ListingGroup)
def workers() -> None:
    """List, add, drain and remove workers. A WORKER is its URL, its id, or a prefix of its id."""


def _spec_options(command: Command) -> Command:
    for add_option in (
        click.option("--api-key-env", metavar="NAME", help="Environment variable that holds the engine's key."),
        click.option(
            "--capacity", type=LimitType(), help="The requests that it runs at once. With none, it is learned."
        ),
        click.option("--cost", type=float, help="A weight: a worker with a higher cost gets less traffic."),
        click.option(
            "--priority", type=int, help="Lower priorities get only the traffic that higher ones cannot take."
        ),
        click.option("--label", "labels", multiple=True, metavar="NAME=VALUE", help="Set a label. May be repeated."),
    ):
        command = add_option(command)
    return command


def _drain_options(command: Command) -> Command:
    for add_option in (
        click.option("--dry-run", is_flag=True, help="Show which workers and models it affects, and change nothing."),
        click.option("--yes", "-y", is_flag=True, help="Do not ask before draining a model's last worker."),
        click.option("--reason", help="Shown on the worker and in the events."),
        click.option("--force", is_flag=True, help="Abort running requests after --timeout-secs, or at once."),
        click.option("--timeout-secs", type=float, help="The drain's deadline."),
    ):
        command = add_option(command)
    return command


def _worker_or_selector(command: Command) -> Command:
    @click.argument("worker", required=False)
    @click.option("--pool", help="Select this pool's workers, instead of one WORKER.")
    @click.option("--selector", "labels", multiple=True, metavar="NAME=VALUE", help="Select by label; all must match.")
    @click.option(
        "--max-unavailable", type=int, help="Limit on unavailable workers. A drain counts unhealthy ones too."
    )
    @wraps(command)
    def selecting(
        client: Client,
        worker: str | None,
        pool: str | None,
        labels: tuple[str, ...],
        max_unavailable: int | None,
        **rest: Any,
    ) -> None:
        pairs = parse_selector(labels) or None
        selector = without_nulls({"pool": pool, "labels": pairs, "max_unavailable": max_unavailable})
        if (worker is None) == (not selector):
            raise click.UsageError("Name one WORKER, or select workers with --pool or --selector")
        command(client, worker, selector, **rest)

    return selecting


@workers.command("list")
@with_client
@click.option("--model", help="Only this model's workers.")
@filter_option("--status", get_args(Status), "Only workers with this status")
@click.option("--pool", help="Only this pool's workers.")
@click.option("--owner", help="Only the workers of this owner's fleet files.")
@click.option("--selector", "labels", multiple=True, metavar="NAME=VALUE", help="Only those with all these labels.")
@watch_option
def list_workers(client: Client, labels: tuple[str, ...], watch: bool, **filters: Any) -> None:
    """List the workers."""
    filters["label"] = [f"{name}={value}" for name, value in parse_selector(labels).items()]
    empty = "No workers match." if any(filters.values()) else "No workers yet. Add one with `corral workers add URL`."
    WORKERS.show(client, filters, empty, watch=watch)


@workers.command()
@with_client
@click.argument("worker")
def get(client: Client, worker: str) -> None:
    """Show one worker."""
    info = client.call("GET", f"/workers/{find_worker(client, worker)}")
    client.show(info, lambda: field_table(info))


@workers.command()
@with_client
@click.argument("url")
@click.option("--role", type=click.Choice(ROLES, case_sensitive=False))
@click.option("--pool", help="The pool that it belongs to.")
@click.option("--runtime", help="The engine's type, instead of detecting it.")
@click.option("--model", "models", multiple=True, help="Route only this model, or rename the engine's only model.")
@_spec_options
@wait_option
def add(
    client: Client,
    url: str,
    role: str | None,
    pool: str | None,
    runtime: str | None,
    models: tuple[str, ...],
    wait: bool,
    **spec: Any,
) -> None:
    """Register the engine at URL."""
    own = {
        "url": url,
        "worker_type": role,
        "pool": pool,
        "runtime_type": runtime,
        "models": [{"id": name} for name in models],
    }
    _report(client, client.call("POST", "/workers", without_nulls(own) | _spec_fields(**spec)), wait)


@workers.command()
@with_client
@click.argument("worker")
@_spec_options
@click.option("--remove-label", "removed", multiple=True, metavar="NAME", help="Remove a label. May be repeated.")
@wait_option
def update(client: Client, worker: str, removed: tuple[str, ...], wait: bool, **spec: Any) -> None:
    """Change a worker in place."""
    change = _spec_fields(**spec)
    change["labels"] |= dict.fromkeys(removed)
    _report(client, client.call("PATCH", f"/workers/{find_worker(client, worker)}", change), wait)


@workers.command()
@with_client
@_worker_or_selector
@_drain_options
@wait_option
def drain(
    client: Client, worker: str | None, selector: dict[str, Any], yes: bool, wait: bool, dry_run: bool, **options: Any
) -> None:
    """Send a worker no new requests, and let its running ones finish."""
    request = without_nulls(options)
    if dry_run:
        _preview_drain(client, worker, selector | request)
    elif worker is None:
        _maintain(client, {"action": "drain", **selector, **request}, yes, wait)
    else:
        _report(client, client.call("POST", f"{_confirmed_path(client, worker, yes)}/drain", request), wait)


@workers.command()
@with_client
@_worker_or_selector
@wait_option
def resume(client: Client, worker: str | None, selector: dict[str, Any], wait: bool) -> None:
    """Put a worker back in service."""
    if worker is None:
        _maintain(client, {"action": "resume", **selector}, True, wait)
    else:
        _report(client, client.call("POST", f"/workers/{find_worker(client, worker)}/resume"), wait)


@workers.command()
@with_client
@click.argument("worker")
@_drain_options
@wait_option
def remove(client: Client, worker: str, yes: bool, wait: bool, dry_run: bool, **options: Any) -> None:
    """Drain a worker, then remove it from Corral. Its engine keeps running, but a deployment's is replaced."""
    if dry_run:
        _preview_drain(client, worker, without_nulls(options))
    else:
        _report(client, client.call("DELETE", _confirmed_path(client, worker, yes), without_nulls(options)), wait)


@workers.command()
@with_client
@click.argument("worker")
@wait_option
def refresh(client: Client, worker: str, wait: bool) -> None:
    """Probe and check a serving worker again, as after a change of its model or tokenizer."""
    _report(client, client.call("POST", f"/workers/{find_worker(client, worker)}/refresh"), wait)


def find_worker_in_history(client: Client, reference: str) -> str:
    """A full id is not looked up, since its worker may have been removed."""
    return reference if is_full_id(reference) else find_worker(client, reference)


def find_worker(client: Client, reference: str) -> str:
    try:
        identity = parse_address(reference).identity
    except InvalidRequest:
        identity = None
    ids = [
        worker["id"]
        for worker in client.call("GET", "/workers")["workers"]
        if parse_address(worker["url"]).identity == identity or (reference and worker["id"].startswith(reference))
    ]
    return only_match(ids, reference, "worker")


def _confirmed_path(client: Client, worker: str, yes: bool) -> str:
    path = f"/workers/{find_worker(client, worker)}"
    if not yes:
        confirm_warning(lambda: client.call("GET", path)["drain_warning"])
    return path


def confirm_warning(get_warning: Callable[[], str | None]) -> None:
    """On a terminal, ask before continuing past a warning."""
    if sys.stdin.isatty() and sys.stderr.isatty() and (warning := get_warning()):
        click.confirm(f"{warning}. Continue?", abort=True, err=True)


def _spec_fields(
    labels: tuple[str, ...], priority: int | None, cost: float | None, capacity: Limit | None, api_key_env: str | None
) -> dict[str, Any]:
    api_key = os.environ.get(api_key_env) if api_key_env else None
    if api_key_env and not api_key:
        raise click.BadParameter(f"the variable {api_key_env} is not set", param_hint="--api-key-env")
    return given_limits(capacity=capacity) | without_nulls(
        {"labels": parse_pairs(labels, "--label"), "priority": priority, "cost": cost, "api_key": api_key}
    )


def parse_pairs(labels: tuple[str, ...], flag: str) -> dict[str, str]:
    if malformed := [label for label in labels if "=" not in label]:
        raise click.BadParameter(f"{malformed[0]!r} is not NAME=VALUE", param_hint=flag)
    return dict(label.split("=", 1) for label in labels)


def parse_selector(labels: tuple[str, ...]) -> dict[str, str]:
    pairs = parse_pairs(labels, "--selector")
    for label in labels:
        name, _, value = label.partition("=")
        if value != pairs[name]:
            problem = f"all must match, and no worker has both {label} and {name}={pairs[name]}"
            raise click.BadParameter(problem, param_hint="--selector")
        # kubectl's forms. Each is also a valid label, which is unlikely to be meant, and would silently match nothing.
        if name.endswith("!") or "=" in value:
            warn(
                f"--selector takes one NAME=VALUE and may be repeated. This looks for {name!r} with the value {value!r}"
            )
    return pairs


def _maintain(client: Client, request: dict[str, Any], yes: bool, wait: bool) -> None:
    if not yes:
        confirm_warning(lambda: client.call("POST", "/maintenance", request, dry_run=True)["warning"])
    accepted = client.call("POST", "/maintenance", request)
    report_bulk_job(client, accepted, f"Rolling {request['action']}", wait)


def report_bulk_job(client: Client, accepted: dict[str, Any], name: str, wait: bool) -> None:
    warn(accepted["warning"])
    skipped = accepted.get("skipped", ())  # older servers do not send this field
    for worker in skipped:
        click.echo(f"{worker['url']} is left alone, since {worker['reason']}", err=True)
    what = f"{name} of {len(accepted['worker_ids']) - len(skipped)} worker(s)"
    if wait:
        job = client.wait(accepted["job_id"])
        if job.get("workers"):
            what = f"{name} of {sum(worker['outcome'] == 'done' for worker in job['workers'])} worker(s)"
        client.show(job, lambda: f"{what}: done")
    else:
        client.show(accepted, lambda: f"{what}: accepted. {follow_hint(accepted['job_id'])}")


def _preview_drain(client: Client, worker: str | None, request: dict[str, Any]) -> None:
    request = {"action": "drain", **request, **({"worker_ids": [find_worker(client, worker)]} if worker else {})}
    planned = client.call("POST", "/maintenance", request, dry_run=True)
    # A drain by name takes over somebody else's.
    show_dry_run(client, planned | {"skipped": []} if worker else planned)


def _report(client: Client, accepted: dict[str, Any], wait: bool) -> None:
    warn(accepted["warning"])
    worker = f"Worker {short(accepted['worker_id'])} ({accepted['url']})"
    if wait:
        job = client.wait(accepted["job_id"])
        cut = sum(step["output"].get("requests_cut", 0) for step in job["steps"] if step["name"] == "confirm_drained")
        outcome = _OUTCOMES.get(job["workflow"], "is ready") + (f". {cut} request(s) were cut" if cut else "")
        client.show(job, lambda: f"{worker} {outcome}")
    else:
        client.show(accepted, lambda: f"{worker}: accepted. {follow_hint(accepted['job_id'])}")
