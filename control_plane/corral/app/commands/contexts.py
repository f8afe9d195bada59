"""`corral contexts`"""

from pathlib import Path

import click
import msgspec
from msgspec.structs import replace

from corral.app.commands import config
from corral.app.commands.client import ListingGroup, without_nulls
from corral.app.commands.config import Config
from corral.app.commands.output import as_json_text, table
from corral.domain.decoding import convert


@click.group(cls=ListingGroup)
def contexts() -> None:
    """Name the servers that you work with, and choose the one that commands go to."""


@contexts.command("list")
@click.option("--json", "as_json", is_flag=True, help="Print JSON.")
def list_contexts(as_json: bool) -> None:
    """List the contexts."""
    stored = config.load()
    rows = [("NAME", "CURRENT", "SERVER", "KEY FROM")]
    for name, context in stored.contexts.items():
        rows.append((name, "*" * (name == stored.current), context.server, context.admin_key_env or ""))
    text = table(rows) if stored.contexts else "No contexts yet. Make one with `corral contexts set NAME --server URL`."
    click.echo(as_json_text(msgspec.structs.asdict(stored)) if as_json else text)


@contexts.command("set")
@click.argument("name", shell_complete=config.complete_name)
@click.option("--server", metavar="URL", help="The control plane's URL.")
@click.option("--admin-key-env", metavar="NAME", help="The environment variable that holds its key.")
@click.option(
    "--ca-cert-path",
    type=click.Path(exists=True, dir_okay=False, resolve_path=True),
    help="The CA that signed its certificate.",
)
def set_context(name: str, **fields: str | Path | None) -> None:
    """Make or change a context."""
    document = msgspec.to_builtins(config.load())
    document.setdefault("contexts", {}).setdefault(name, {}).update(without_nulls(fields))
    config.save(convert(document, Config))
    click.echo(f"The context {name} was saved. Use it with --context, or `corral contexts use {name}`")


@contexts.command()
@click.argument("name", shell_complete=config.complete_name)
def use(name: str) -> None:
    """Send later commands to this context's server."""
    stored = config.load()
    server = stored.require(name).server
    config.save(replace(stored, current=name))
    click.echo(f"Commands now go to {server}")


@contexts.command()
@click.argument("name", shell_complete=config.complete_name)
def remove(name: str) -> None:
    """Forget a context."""
    stored = config.load()
    stored.require(name)
    rest = {other: context for other, context in stored.contexts.items() if other != name}
    config.save(Config(stored.current if stored.current in rest else None, rest))
    click.echo(f"The context {name} was removed")
