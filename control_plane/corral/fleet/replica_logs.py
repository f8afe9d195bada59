"""Reading a replica's log from any process. Its controller is asked for a fresh copy, through the database."""

import asyncio
import time

from corral.fleet.service import Fleet
from corral.store import deployments, drivers, replicas
from corral.store.database import Transaction

_WAIT_SECS, _POLL_SECS = 5.0, 0.05


async def read_log(fleet: Fleet, deployment: str, replica: str) -> tuple[str, bool]:
    """Its end, and whether that is current. It is an earlier copy if the controller has not answered."""
    has_controller = await fleet.database.write(_ask, deployment, replica)
    deadline = time.monotonic() + (_WAIT_SECS if has_controller else 0)
    while True:
        log, is_stale = await fleet.database.read(replicas.read_log, deployment, replica)
        if not is_stale or time.monotonic() >= deadline:
            return log, not is_stale
        await asyncio.sleep(_POLL_SECS)


def _ask(tx: Transaction, name: str, replica: str) -> bool:
    deployment = deployments.require(tx, name)
    if any(one.name == replica and one.state != "new" and not one.has_exited for one in replicas.current(tx, name)):
        replicas.ask_for_log(tx, replica)
    return drivers.is_running(tx, deployment.driver)
