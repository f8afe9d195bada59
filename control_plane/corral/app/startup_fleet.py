"""The workers that `serve` is given by flags and by --fleet."""

import os
from dataclasses import replace

import click
import msgspec

from corral.app import fleet_paths
from corral.app.commands.diffs import summarize_diff
from corral.app.discovery import read_selection
from corral.app.settings import Settings
from corral.controllers.discovery.pods import SELECTOR_FLAGS
from corral.domain.errors import StartupError
from corral.domain.keys import SERVE_COMMAND
from corral.domain.specs import FILE_SOURCE, FLAGS_SOURCE, Role
from corral.fleet import applying
from corral.fleet.applying import Application
from corral.fleet.service import Fleet
from corral.fleetfile import reading
from corral.fleetfile.ownership import Options
from corral.fleetfile.problems import InvalidFleet


async def apply_at_start(settings: Settings, fleet: Fleet) -> None:
    """Both are checked before either is applied."""
    applications = {}
    name = "flags"
    try:
        if (from_flags := _from_flags(settings)) is not None:
            applications[name] = from_flags
        if settings.fleet is not None:
            name = str(settings.fleet)
            applications[name] = _from_file(settings, fleet)
            if from_flags:
                sparing = replace(from_flags.options, spared=applications[name].desired.workers.keys())
                applications["flags"] = replace(from_flags, options=sparing)
        _check_topology(
            settings, {w.spec.worker_type for a in applications.values() for w in a.desired.workers.values()}
        )
        for name, application in applications.items():  # noqa: B007  (the error below names it)
            await fleet.database.read(applying.preview, fleet.feed.snapshot, application)
        for name, application in applications.items():
            diff, _ = await fleet.apply(application, SERVE_COMMAND)
            click.echo(f"From {name}: {summarize_diff(msgspec.to_builtins(diff))}")
    except InvalidFleet as error:
        raise StartupError(f"In {name}: {error}") from None
    fleet.started.set()


def _from_flags(settings: Settings) -> Application | None:
    flags: dict[str, tuple[Role, tuple[str, ...]]] = {
        "--worker-urls": ("regular", settings.worker_urls),
        "--encode": ("encode", settings.encode),
        "--prefill": ("prefill", settings.prefill),
        "--decode": ("decode", settings.decode),
    }
    # Without any of these flags nothing is pruned, as with an empty file.
    if not any(words for _, words in flags.values()):
        return None
    return Application(reading.read_flags(flags), Options(FLAGS_SOURCE, {}, prune=True))


def _from_file(settings: Settings, fleet: Fleet) -> Application:
    assert settings.fleet
    desired = reading.read_files(fleet_paths.read([settings.fleet]))
    return fleet.application(desired, Options(FILE_SOURCE, os.environ))


def _check_topology(settings: Settings, listed: set[Role]) -> None:
    if settings.pd_disaggregation and settings.epd_disaggregation:
        raise StartupError("--pd-disaggregation and --epd-disaggregation contradict each other; give one")
    selection = read_selection(settings)
    selected = selection.selectors if selection else {}
    demands: list[tuple[bool, str, tuple[Role, ...]]] = [
        (settings.pd_disaggregation, "--pd-disaggregation", ("prefill", "decode")),
        (settings.epd_disaggregation, "--epd-disaggregation", ("encode", "prefill", "decode")),
        *((role != "regular", SELECTOR_FLAGS[role], ("prefill", "decode")) for role in selected),
    ]
    for is_set, flag, needed in demands:
        if is_set and (missing := [role for role in needed if role not in listed and role not in selected]):
            flags = [SELECTOR_FLAGS[role] if selected else f"--{role}" for role in missing]
            raise StartupError(f"{flag} needs {' and '.join(flags)} workers too")
