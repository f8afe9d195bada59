"""Listing and watching pods."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from functools import partial
from typing import Any

import aiohttp
import msgspec
from kubernetes_asyncio import client

from corral.controllers.discovery.pods import Metadata, PodDocument, Selection
from corral.drivers import cluster
from corral.drivers.cluster import ClusterError, Refusal

USER = "Discovery"
_PAGE_SIZE = 500
# The server ends each watch after this long, so one that lasts much longer has a dead connection.
_WATCH_SECS = 30
_TIMEOUT = aiohttp.ClientTimeout(total=_WATCH_SECS + 10, connect=5)


class Expired(ClusterError):
    """The server no longer has the changes since that version."""


class PodList(msgspec.Struct):
    metadata: Metadata
    items: list[PodDocument]


class _Event(msgspec.Struct):
    type: str
    object: msgspec.Raw


class Cluster:
    """Does without the library's models, which block the event loop for a millisecond a pod, and without its `Watch`,
    which does not tell when the server has accepted the watch.
    """

    def __init__(self, core: client.CoreV1Api, selection: Selection) -> None:
        self._selection = selection
        self._list: Any = (
            partial(core.list_namespaced_pod, selection.namespace)
            if selection.namespace
            else core.list_pod_for_all_namespaces
        )

    async def list_pods(self) -> tuple[list[PodDocument], str]:
        """Also gives the version to watch from."""
        pods, next_page = [], None
        while True:
            async with self._get(limit=_PAGE_SIZE, _continue=next_page) as response:
                page = msgspec.json.decode(await response.read(), type=PodList)
            pods += page.items
            if not (next_page := page.metadata.next_page):
                return pods, page.metadata.resource_version

    @asynccontextmanager
    async def watch(self, version: str) -> AsyncIterator[AsyncIterator[tuple[str, PodDocument]]]:
        """Each change since the version, with its kind, until the server ends the watch."""
        options = {"resource_version": version, "allow_watch_bookmarks": True, "timeout_seconds": _WATCH_SECS}
        async with self._get(watch=True, **options) as response:
            yield (self._change(line) async for line in response.content)

    def _change(self, line: bytes) -> tuple[str, PodDocument]:
        event = msgspec.json.decode(line, type=_Event)
        if event.type == "ERROR":
            raise self._explain(msgspec.json.decode(event.object, type=Refusal))
        return event.type, msgspec.json.decode(event.object, type=PodDocument)

    @asynccontextmanager
    async def _get(self, **query: Any) -> AsyncIterator[aiohttp.ClientResponse]:
        options = {"label_selector": self._selection.label_selector, "_request_timeout": _TIMEOUT}
        async with await self._list(**query, **options, _preload_content=False) as response:
            if response.status != 200:
                raise self._explain(await cluster.read_refusal(response))
            yield response

    def _explain(self, refusal: Refusal) -> ClusterError:
        if refusal.code == 410:
            return Expired(refusal.message)
        advice = f"Let Corral's account list and watch pods in {self._selection.place}"
        advice += "" if self._selection.namespace else ", or pass --service-discovery-namespace"
        return cluster.explain(refusal, advice)


@asynccontextmanager
async def connect(selection: Selection) -> AsyncIterator[Cluster]:
    async with cluster.connect(USER) as core:
        yield Cluster(core, selection)
