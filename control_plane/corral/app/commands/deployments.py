"""`corral deployments`"""

from typing import Any, get_args

import click

from corral.app.commands.client import Client, Command, ListingGroup, wait_option, with_client, without_nulls
from corral.app.commands.deployment_tables import DEPLOYMENTS, describe
from corral.app.commands.errors import CommandError
from corral.app.commands.listing import Item, watch_option
from corral.app.commands.output import follow_hint, printable, warn
from corral.app.commands.workers import confirm_warning
from corral.app.options import FiniteFloat
from corral.domain.declarations import check_slug
from corral.domain.deployment_specs import MAX_REPLICAS, EngineName
from corral.domain.errors import InvalidRequest
from corral.domain.specs import ROLES

_COUNT = click.IntRange(0, MAX_REPLICAS)


@click.group(cls=ListingGroup)
def deployments() -> None:
    """List, create, scale, restart, roll back and remove deployments: models whose workers Corral starts."""


def _replica_options(command: Command) -> Command:
    for add_option in (
        click.option("--idle-secs", type=FiniteFloat(), help="With no request for this long, it goes to --min."),
        click.option("--target-wait-secs", type=FiniteFloat(), help="How long autoscaling lets requests queue."),
        click.option("--max", type=click.IntRange(1, MAX_REPLICAS), metavar="N", help="Autoscale, up to this many."),
        click.option("--min", type=_COUNT, metavar="N", help="The fewest that autoscaling leaves. It may be 0."),
        click.option("--replicas", type=_COUNT, metavar="N", help="A fixed number of replicas."),
    ):
        command = add_option(command)
    return command


@deployments.command("list")
@with_client
@watch_option
def list_deployments(client: Client, watch: bool) -> None:
    """List the deployments, with their ready and wanted replicas."""
    empty = "No deployments yet. Add one with `corral deployments create NAME --engine ENGINE --model MODEL`."
    DEPLOYMENTS.show(client, {}, empty, watch=watch)


@deployments.command()
@with_client
@click.argument("name")
def get(client: Client, name: str) -> None:
    """Show one deployment, with its rollout, replicas and revisions."""
    deployment = client.call("GET", _path(name))
    client.show(deployment, lambda: describe(deployment))


@deployments.command()
@with_client
@click.argument("name")
@click.argument("words", nargs=-1, metavar="[-- ARGS...]")
@click.option("--engine", type=click.Choice(get_args(EngineName)), help="Without it, ARGS are the whole command.")
@click.option("--model", help="A Hugging Face name, or a path.")
@_replica_options
@click.option("--gpus", type=click.IntRange(min=0), metavar="N", help="For each replica.")
@click.option("--namespace", help="Run the replicas as pods in this Kubernetes namespace.")
@click.option("--image", help="The pods' image.")
@wait_option
def create(
    client: Client,
    name: str,
    words: tuple[str, ...],
    engine: str | None,
    model: str | None,
    gpus: int | None,
    namespace: str | None,
    image: str | None,
    wait: bool,
    **counts: Any,
) -> None:
    """Add a deployment. ARGS go to its engine. In a command, {port} stands for the port to listen on."""
    if engine is None and (not words or words[0].startswith("-")):
        raise click.UsageError("Give --engine and --model, or a command after --, as in `-- my-server --port {port}`")
    if engine and not model:
        raise click.UsageError("--engine needs --model: a Hugging Face name, or a path")
    if (namespace is None) != (image is None):
        raise click.UsageError("Give both --namespace and --image, or neither")
    spec = {
        "engine": engine,
        "model": model,
        "args" if engine else "command": words,
        "replicas": _replicas({}, **counts),
        "gpus": gpus,
        "kubernetes": None if namespace is None else {"namespace": namespace, "image": image},
    }
    _report(client, client.call("PUT", _path(name), without_nulls(spec), {"If-None-Match": "*"}), wait, "was created")


@deployments.command()
@with_client
@click.argument("name")
@click.argument("count", required=False, type=_COUNT, metavar="[N]")
@click.option("--role", type=click.Choice(ROLES, case_sensitive=False), help="Needed if the deployment has roles.")
@_replica_options
@wait_option
def scale(
    client: Client, name: str, count: int | None, role: str | None, replicas: int | None, wait: bool, **limits: Any
) -> None:
    """Set the number of replicas, or autoscale. Autoscaling settings that are left out keep their values."""
    if None not in (count, replicas):
        raise click.UsageError("Give the number once: as N, or as --replicas")
    fixed = replicas if count is None else count
    if fixed is None and not without_nulls(limits):
        raise click.UsageError("Give a number of replicas, or a range with --min and --max")
    current = _autoscaling_of(client.call("GET", _path(name)), role) if fixed is None else {}
    request = without_nulls({"replicas": _replicas(current, fixed, **limits), "role": role})
    _report(client, client.call("POST", f"{_path(name)}/scale", request), wait, "was scaled")


@deployments.command()
@with_client
@click.argument("name")
@wait_option
def restart(client: Client, name: str, wait: bool) -> None:
    """Replace every replica, by rolling out the same spec as a new revision."""
    _report(client, client.call("POST", f"{_path(name)}/restart"), wait, "was restarted")


@deployments.command()
@with_client
@click.argument("name")
@click.option("--revision", type=click.IntRange(min=1), metavar="N", help="[default: the last other one that served]")
@wait_option
def rollback(client: Client, name: str, revision: int | None, wait: bool) -> None:
    """Roll out an earlier revision's spec, as a new revision."""
    accepted = client.call("POST", f"{_path(name)}/rollback", without_nulls({"revision": revision}))
    _report(client, accepted, wait, "was rolled back")


@deployments.command()
@with_client
@click.argument("name")
@click.option("--force", is_flag=True, help="Abort the requests that are running.")
@click.option("--yes", "-y", is_flag=True, help="Do not ask before stopping replicas that serve.")
@wait_option
def remove(client: Client, name: str, force: bool, yes: bool, wait: bool) -> None:
    """Drain and stop its replicas, then forget the deployment and its revisions."""

    def warning() -> str | None:
        ready = client.call("GET", _path(name))["ready"]
        return f"This stops the {ready} ready replica(s) of {name}" if ready else None

    if not yes:
        confirm_warning(warning)
    _report(client, client.call("DELETE", _path(name), force=force), wait, "was removed", with_revision=False)


@deployments.command()
@with_client
@click.argument("name")
@click.argument("replica", required=False)
def logs(client: Client, name: str, replica: str | None) -> None:
    """Print the end of a replica's log. By default that of each current one, or else of the one that ended last."""
    deployment = client.call("GET", _path(name))
    current, ended = ([one["name"] for one in deployment[field]] for field in ("replicas", "ended_replicas"))
    if replica is not None and replica not in current + ended:
        message = f"{name} has no replica {replica!r}; `corral deployments get {name}` shows them"
        raise CommandError(message, "replica_not_found")
    chosen = [replica] if replica else current or ended[:1]
    found = [client.call("GET", f"{_path(name)}/replicas/{one}/log") for one in chosen]
    for one in found:
        if not one["is_current"]:
            warn(f"The controller of {one['replica']} did not answer, so this is an earlier copy of its log")
    texts = [("" if replica else f"==> {one['replica']} <==\n") + printable(one["log"]).rstrip() for one in found]
    client.show({"logs": found}, lambda: "\n\n".join(texts) if found else f"{name} has had no replica yet.")


def _path(name: str) -> str:
    try:
        return f"/deployments/{check_slug(name)}"
    except InvalidRequest as error:
        raise click.BadParameter(error.message.removeprefix("name: "), param_hint="NAME") from None


def _replicas(current: Item, replicas: int | None, **options: float | None) -> int | Item | None:
    """As the API takes them. `current` has the autoscaling settings that stay unless an option changes them."""
    if not (limits := without_nulls(options)):
        return replicas
    flag = "--" + next(iter(limits)).replace("_", "-")
    if replicas is not None:
        raise click.UsageError(f"{flag} is for autoscaling, so it cannot go with a fixed number of replicas")
    if "max" not in current | limits:
        raise click.UsageError(f"{flag} is for autoscaling, which needs --max")
    return current | limits


def _autoscaling_of(deployment: Item, role: str | None) -> Item:
    spec = deployment["spec"]
    if "roles" in spec and role not in spec["roles"]:
        raise click.UsageError(f"{deployment['name']} needs --role, with one of {', '.join(spec['roles'])}")
    replicas = (spec["roles"][role] if "roles" in spec else spec).get("replicas")
    return replicas if isinstance(replicas, dict) else {}


def _report(client: Client, accepted: Item, wait: bool, outcome: str, *, with_revision: bool = True) -> None:
    warn(accepted["warning"])
    subject, job_id = f"Deployment {accepted['name']}", accepted["job_id"]
    if job_id is None:
        client.show(accepted, lambda: f"{subject} already has this spec")
    elif wait:
        revision = f", and is at revision {accepted['revision']}" if with_revision else ""
        client.show(client.wait(job_id), lambda: f"{subject} {outcome}{revision}")
    else:
        client.show(accepted, lambda: f"{subject}: accepted. {follow_hint(job_id)}")
