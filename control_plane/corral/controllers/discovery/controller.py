"""Watching the selected pods, and reconciling the registry whenever they or it change."""

import asyncio
import logging
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import NoReturn

from corral.controllers.base import Controller
from corral.controllers.discovery import cluster, pods
from corral.controllers.discovery.cluster import Cluster, Expired
from corral.controllers.discovery.pods import Pod, PodDocument, Selection
from corral.controllers.discovery.reconciling import RETRY_SECS, reconcile
from corral.domain.snapshot import Snapshot
from corral.drivers.cluster import ClusterError
from corral.fleet.service import Fleet
from corral.jobs.periodic import repeat, stop
from corral.store import discovery
from corral.store.database import Transaction
from corral.store.discovery import Problem

log = logging.getLogger(__name__)

_POLL_SECS = 0.5
# A round costs time in proportion to the fleet, so a burst of changes shares one.
_PAUSE_SECS = 0.1
_RELIST_SECS = 1.0
# So that a server or proxy that ends each watch at once is not flooded.
_REWATCH_SECS = 0.2


@dataclass(frozen=True)
class View:
    #: By UID. None until a whole list has been read, so that an outage at start-up removes no worker.
    pods: Mapping[str, Pod] | None = None
    #: Why the pods may be out of date.
    failure: Problem | None = None


class PodWatch:
    def __init__(self, selection: Selection, on_change: Callable[[], None]) -> None:
        self.view = View()
        self._selection = selection
        self._on_change = on_change

    async def run(self) -> NoReturn:
        await repeat(self._follow, _RELIST_SECS)

    async def _follow(self) -> None:
        try:
            async with cluster.connect(self._selection) as connection:
                documents, version = await connection.list_pods()
                found = {pod.uid: pod for document in documents if (pod := pods.read(document, self._selection))}
                self._publish(replace(self.view, pods=found))
                while True:
                    version = await self._watch(connection, version)
                    await asyncio.sleep(_REWATCH_SECS)
        except Expired:
            pass  # no fault: the next round lists afresh
        except ClusterError as error:
            failure = Problem("cluster", "Discovery cannot follow the cluster's pods", error.message, error.code)
            self._publish(replace(self.view, failure=failure))

    async def _watch(self, connection: Cluster, version: str) -> str:
        async with connection.watch(version) as changes:
            # Not before now, since an account may have the right to list and not to watch.
            self._publish(replace(self.view, failure=None))
            async for kind, document in changes:
                version = document.metadata.resource_version
                if kind != "BOOKMARK":
                    self._record(document, is_deleted=kind == "DELETED")
        return version

    def _record(self, document: PodDocument, *, is_deleted: bool) -> None:
        uid, known = document.metadata.uid, self.view.pods or {}
        pod = None if is_deleted else pods.read(document, self._selection)
        if pod != known.get(uid):
            # A copy, since a transaction may be reading the last view on its thread.
            changed = {**known, uid: pod} if pod else {other: known[other] for other in known if other != uid}
            self._publish(replace(self.view, pods=changed))

    def _publish(self, view: View) -> None:
        self.view = view
        self._on_change()


class Discoverer(Controller):
    lease = discovery.LEASE

    def __init__(self, fleet: Fleet, selection: Selection, holder: str) -> None:
        super().__init__(fleet.database, holder)
        self._fleet = fleet
        self._selection = selection

    async def run(self) -> NoReturn:
        # A process whose other flags are refused must not have changed the fleet.
        await self._fleet.started.wait()
        await super().run()

    async def lead(self) -> NoReturn:
        """Lists afresh: what this process saw before another had the lease may be older than the registry."""
        changed, settled = asyncio.Event(), None
        watch = PodWatch(self._selection, changed.set)
        watching = asyncio.create_task(watch.run())
        try:
            while True:
                changed.clear()
                view, snapshot = watch.view, self._fleet.feed.snapshot
                # The clock starts a round too, to retry registrations that have failed.
                state = view, snapshot.revision, time.monotonic() // RETRY_SECS
                if settled != state:
                    for problem in await self.write(self._settle, snapshot, view):
                        log.warning("%s. %s", problem.title, problem.detail)
                    settled = state
                await asyncio.sleep(_PAUSE_SECS)
                with suppress(TimeoutError):
                    await asyncio.wait_for(changed.wait(), _POLL_SECS)
        finally:
            await stop([watching])

    def _settle(self, tx: Transaction, known: Snapshot, view: View) -> list[Problem]:
        """Gives the problems that are new."""
        if view == View():
            return []  # the last holder's problems stand until the cluster has been asked
        problems = []
        if view.failure:
            problems.append(view.failure)
        elif not view.pods:
            detail = f"Discovery looks in {self._selection.place}, with {self._selection.as_flags()}"
            problems.append(Problem("selection", "No pod matches a selector", detail))
        if view.pods is not None:
            problems += reconcile(tx, known, view.pods, self._fleet.drain_timeout_secs, self._selection.api_key)
        return discovery.set_problems(tx, problems)
