"""One driver's loop: look at its instances, reconcile them with the registry, then start and stop them."""

import asyncio
import time
from collections.abc import Collection
from typing import NoReturn

from corral.controllers.base import Controller
from corral.controllers.deployments.reconciling import Orders, Sighting, reconcile
from corral.controllers.deployments.replicas import Timeouts
from corral.domain.deployments import Deployment, DriverName
from corral.domain.errors import CorralError
from corral.drivers.base import CannotStart, Driver, Observation
from corral.fleet.service import Fleet
from corral.store import deployments, drivers, replicas
from corral.store.database import Transaction

# Back-offs and time limits end with time alone, so a round is due this often even if nothing has changed.
_ROUND_SECS = 1.0
# How long a replica that could not be started is left before the next try.
_BLOCKED_SECS = 2.0


class DeploymentController(Controller):
    def __init__(self, fleet: Fleet, driver: Driver, startup_timeout_secs: float, holder: str) -> None:
        super().__init__(fleet.database, holder)
        self.lease = drivers.lease_of(driver.name)
        self._fleet, self._driver = fleet, driver
        self._timeouts = Timeouts(startup_timeout_secs, fleet.drain_timeout_secs)
        #: By replica: when it could not be started and why, and why it could not be stopped.
        self._refusals: dict[str, tuple[float, str]] = {}
        self._stop_errors: dict[str, str] = {}
        #: The replicas whose logs were copied after they had exited.
        self._copied: set[str] = set()

    async def run(self) -> NoReturn:
        # A process whose other flags are refused must not have started anything.
        await self._fleet.started.wait()
        await super().run()

    async def lead(self) -> NoReturn:
        await self.write(drivers.announce, self._driver.name, self._driver.allowed)
        settled: object = None
        own: list[Deployment] = []
        wanted_logs: set[str] = set()
        while True:
            began_at, snapshot = time.monotonic(), self._fleet.feed.snapshot
            if snapshot.deployments or own:
                own, wanted_logs = await self._database.read(_read, self._driver.name)
            observation = await self._driver.observe(own)
            logs = await self._read_logs(observation, wanted_logs)
            state = observation, snapshot.revision, began_at // _ROUND_SECS
            if (own or observation.instances) and (logs or state != settled) and not self._fleet.is_stopping:
                notes = {name: note for name, (_, note) in self._refusals.items()} | self._stop_errors
                sighting = Sighting(self._driver.name, {one.uid for one in own}, observation, logs, notes)
                orders = await self.write(reconcile, snapshot, sighting, self._timeouts)
                self._copied = {name for name, one in observation.instances.items() if one.state == "exited"}
                await self._carry_out(orders)
                settled = None if orders.stop else state
            # A large fleet is looked at less often.
            await asyncio.sleep(max(self._driver.poll_secs, min(time.monotonic() - began_at, 5)))

    async def _read_logs(self, observation: Observation, wanted: Collection[str]) -> dict[str, str | None]:
        due = (
            name
            for name, instance in observation.instances.items()
            if name in wanted or (instance.state == "exited" and name not in self._copied)
        )
        return {name: await self._driver.read_log(name) for name in due}

    async def _carry_out(self, orders: Orders) -> None:
        self._stop_errors = {}
        for name in orders.stop:
            try:
                await self._driver.stop(name)
            except CorralError as error:
                self._stop_errors[name] = error.message
        earlier, self._refusals = self._refusals, {}
        for launch in orders.start:
            if launch.name in earlier and time.monotonic() - earlier[launch.name][0] < _BLOCKED_SECS:
                self._refusals[launch.name] = earlier[launch.name]
                continue
            try:
                await self._driver.start(launch)
            except CannotStart as error:
                self._refusals[launch.name] = time.monotonic(), str(error)


def _read(tx: Transaction, driver: DriverName) -> tuple[list[Deployment], set[str]]:
    return [one for one in deployments.every(tx).values() if one.driver == driver], replicas.wanted_logs(tx)
