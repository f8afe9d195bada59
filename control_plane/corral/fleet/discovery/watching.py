"""Keeping a view of the selected pods current."""

import asyncio
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import NoReturn

from corral.fleet.discovery import cluster, pods
from corral.fleet.discovery.cluster import Cluster, ClusterError, Expired
from corral.fleet.discovery.documents import PodDocument
from corral.fleet.discovery.pods import Pod
from corral.fleet.discovery.selection import Selection
from corral.jobs.periodic import repeat

_RETRY_SECS = 1.0
# So that a server or proxy that ends each watch at once is not flooded.
_REWATCH_SECS = 0.2


@dataclass(frozen=True)
class View:
    #: By UID. None until a whole list has been read: not knowing is not the same as there being none.
    pods: Mapping[str, Pod] | None = None
    #: Why the pods may be out of date.
    failure: str | None = None


class PodWatch:
    def __init__(self, selection: Selection, on_change: Callable[[], None]) -> None:
        self.view = View()
        self._selection = selection
        self._on_change = on_change

    async def run(self) -> NoReturn:
        await repeat(self._follow, _RETRY_SECS)

    async def _follow(self) -> None:
        try:
            async with cluster.connect(self._selection) as connection:
                documents, version = await connection.list_pods()
                found = {pod.uid: pod for document in documents if (pod := pods.read(document, self._selection))}
                self._show(replace(self.view, pods=found))
                while True:
                    version = await self._watch(connection, version)
                    await asyncio.sleep(_REWATCH_SECS)
        except Expired:
            pass  # no fault: the next round lists afresh
        except ClusterError as error:
            self._show(replace(self.view, failure=error.message))

    async def _watch(self, connection: Cluster, version: str) -> str:
        async with connection.watch(version) as changes:
            # Not before now, since an account may have the right to list and not to watch.
            self._show(replace(self.view, failure=None))
            async for kind, document in changes:
                version = document.metadata.resource_version
                if kind != "BOOKMARK":
                    self._note(document, is_deleted=kind == "DELETED")
        return version

    def _note(self, document: PodDocument, *, is_deleted: bool) -> None:
        uid, known = document.metadata.uid, self.view.pods or {}
        pod = None if is_deleted else pods.read(document, self._selection)
        if pod != known.get(uid):
            # A copy, since a transaction may be reading the last view on its thread.
            changed = {**known, uid: pod} if pod else {other: known[other] for other in known if other != uid}
            self._show(replace(self.view, pods=changed))

    def _show(self, view: View) -> None:
        self.view = view
        self._on_change()
