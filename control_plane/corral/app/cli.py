"""The `corral` command. Servers are imported only by the commands that run them, to keep the others quick."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import click

from corral.app.commands.contexts import contexts
from corral.app.commands.db import db
from corral.app.commands.deployments import deployments
from corral.app.commands.events import events
from corral.app.commands.fleet import apply, export, plan
from corral.app.commands.history import history, rollback
from corral.app.commands.jobs import jobs
from corral.app.commands.keys import keys
from corral.app.commands.models import models
from corral.app.commands.requests import queues, requests
from corral.app.commands.routers import routers
from corral.app.commands.routes import routes
from corral.app.commands.secret_key import secret_key
from corral.app.commands.usage import usage
from corral.app.commands.workers import workers
from corral.app.commands.workflows import notifications, run, workflows
from corral.app.options import ServerCommand, option
from corral.app.settings import Settings, settings_options
from corral.domain.errors import CorralError, StartupError


class _Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return sorted([*self.commands, "worker"])

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        is_plan = plan.name in args
        try:
            return super().parse_args(ctx, args)
        except click.UsageError as error:
            # A misplaced option must not pass for drift.
            error.exit_code = 1 if is_plan else error.exit_code  # type: ignore[misc]
            raise

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name == "worker":
            from corral_worker.cli import main as worker

            return worker
        return super().get_command(ctx, cmd_name)


@click.group(
    cls=_Commands,
    commands=[
        *(workers, deployments, models, routes, jobs, events, routers, keys, contexts),
        *(usage, requests, queues),
        *(plan, apply, export, history, rollback),
        *(run, workflows, notifications, db, secret_key),
    ],
    context_settings={"help_option_names": ["-h", "--help"]},
)
@click.version_option(package_name="corral")
def main() -> None:
    """A control plane for fleets of LLM inference workers.

    Every setting is also an environment variable: --data-dir is CORRAL_DATA_DIR, and so on.
    """


@main.command(cls=ServerCommand)
@settings_options
def serve(**settings: Any) -> None:
    """Run the API, the job runner and the router, on one port."""
    from corral.app import serving

    with _one_line_errors():
        serving.serve(Settings.from_options(**settings))


@main.command(cls=ServerCommand)
@option("model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="A Hugging Face model id or a folder.")
@option("topology", default="2", help="The number of local workers, or of each role: 1p1d, 2e1p1d, ...")
@option("devices", default="auto", help="Devices, assigned to the workers in turn, such as cuda:0,cuda:1.")
@option("cache_mb", type=click.IntRange(min=1), help="KV cache for each device, in MiB.  [default: from free memory]")
@settings_options
def up(model: str, topology: str, devices: str, cache_mb: int | None, **settings: Any) -> None:
    """Run `serve` together with local workers."""
    from corral.app.local_workers import LocalPlan, parse_topology
    from corral.app.up import up

    try:
        roles = parse_topology(topology)
    except ValueError as error:
        raise click.BadParameter(str(error), param_hint="--topology") from None
    device_names = tuple(devices.replace(",", " ").split()) or ("auto",)
    local = LocalPlan(model, roles, device_names, cache_mb, settings["grpc_max_message_mb"])
    with _one_line_errors():
        up(Settings.from_options(**settings), local)


@contextmanager
def _one_line_errors() -> Iterator[None]:
    try:
        yield
    except (StartupError, CorralError) as error:
        raise click.ClickException(str(error)) from None
