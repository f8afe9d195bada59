"""Starting the drivers that the flags allow, each with its controller, and the autoscaler."""

from collections.abc import Sequence
from importlib.util import find_spec

import click

from corral.app.data_dir import DataDir
from corral.app.process import Process
from corral.controllers.deployments.autoscaler import Autoscaler
from corral.controllers.deployments.controller import DeploymentController
from corral.domain.errors import StartupError
from corral.drivers.base import Driver
from corral.drivers.local import LocalDriver
from corral.fleet.service import Fleet


async def start_deployments(process: Process, fleet: Fleet, data_dir: DataDir, others: Sequence[Driver]) -> None:
    """`others` are the drivers of the command that started this process."""
    settings, drivers = process.settings, list(others)
    rights = settings.deployment_rights
    if rights.local_engines:
        local = LocalDriver(rights.local_engines, settings.local_engines_host, data_dir.replicas, data_dir.replica_logs)
        process.stack.callback(_announce_survivors, local)
        drivers.append(local)
    if rights.namespaces:
        drivers.append(await _kubernetes_driver(rights.namespaces))
    startup_secs = settings.worker_startup_timeout_secs
    process.run_in_background(*(DeploymentController(fleet, one, startup_secs, process.id).run() for one in drivers))
    if drivers:
        process.run_in_background(Autoscaler(process.database, fleet.feed, process.id).run())


async def _kubernetes_driver(namespaces: tuple[str, ...]) -> Driver:
    if find_spec("kubernetes_asyncio") is None:
        raise StartupError("--deployment-namespaces needs Corral's `kubernetes` extra: pip install '.[kubernetes]'")
    from corral.drivers.cluster import load_configuration
    from corral.drivers.kubernetes import USER, KubernetesDriver

    await load_configuration(USER)
    return KubernetesDriver(namespaces)


def _announce_survivors(driver: LocalDriver) -> None:
    if count := driver.running:
        advice = "To stop them, run `corral deployments remove NAME` while Corral is up"
        click.echo(f"{count} local replica(s) go on running, and the next start adopts them. {advice}", err=True)
