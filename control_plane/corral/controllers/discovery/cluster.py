"""Calls to the Kubernetes API. Only this module needs the `kubernetes` extra."""

import os
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from functools import partial
from typing import Any

import aiohttp
import msgspec
from kubernetes_asyncio import client, config

from corral.controllers.discovery.pods import Metadata, PodDocument, Selection
from corral.domain.errors import CorralError

_PAGE_SIZE = 500
# The server ends each watch after this long, so one that lasts much longer has a dead connection.
_WATCH_SECS = 30
_TIMEOUT = aiohttp.ClientTimeout(total=_WATCH_SECS + 10, connect=5)


class ClusterError(CorralError):
    """Pods cannot be read. The message says what to change."""

    code = "cluster_not_configured"


class Expired(ClusterError):
    """The server no longer has the changes since that version."""


class PodList(msgspec.Struct):
    metadata: Metadata
    items: list[PodDocument]


class Refusal(msgspec.Struct):
    code: int
    message: str = ""


class _Event(msgspec.Struct):
    type: str
    object: msgspec.Raw


class Cluster:
    """Does without the library's models, which block the event loop for a millisecond a pod, and without its `Watch`,
    which does not tell when the server has accepted the watch.
    """

    def __init__(self, api: client.ApiClient, selection: Selection) -> None:
        self._selection = selection
        core = client.CoreV1Api(api)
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
                try:
                    message = msgspec.json.decode(await response.read(), type=Refusal).message
                except msgspec.DecodeError:
                    message = response.reason
                raise self._explain(Refusal(response.status, message))
            yield response

    def _explain(self, refusal: Refusal) -> ClusterError:
        if refusal.code == 410:
            return Expired(refusal.message)
        advice = "Check the API server"
        if refusal.code == 401:
            advice = "Renew the service account's token, or the credentials in KUBECONFIG"
        elif refusal.code == 403:
            advice = f"Let Corral's account list and watch pods in {self._selection.place}"
            advice += "" if self._selection.namespace else ", or pass --service-discovery-namespace"
        return ClusterError(
            f"{advice}. Kubernetes answered {refusal.code}: {refusal.message}", code=f"cluster_{refusal.code}"
        )


async def load_configuration() -> client.Configuration:
    in_cluster, path = os.environ.get("KUBERNETES_SERVICE_HOST"), os.environ.get("KUBECONFIG")
    if not (in_cluster or path):
        raise ClusterError("Discovery needs a cluster: run Corral in a pod, or set KUBECONFIG")
    # The library's default host is localhost, which would hide a file that names no server.
    configuration = client.Configuration(host="")
    try:
        if in_cluster:
            config.load_incluster_config(client_configuration=configuration)
        else:
            await config.load_kube_config(path, client_configuration=configuration, persist_config=False)
        if not configuration.host:
            raise ValueError("it names no server")
    except Exception as error:  # a malformed file raises whatever the library trips over
        advice = "Mount the pod's service account token" if in_cluster else f"Check the file in KUBECONFIG, {path}"
        # Only the first line, since YAML's errors go on to quote the file, which holds secrets.
        raise ClusterError(f"{advice}: {_first_line(error)}") from None
    return configuration


@asynccontextmanager
async def connect(selection: Selection) -> AsyncIterator[Cluster]:
    """Credentials are read afresh each time, as they may have been renewed."""
    configuration = await load_configuration()
    try:
        async with client.ApiClient(configuration) as api:
            yield Cluster(api, selection)
    except (aiohttp.ClientError, OSError, msgspec.DecodeError) as error:
        message = f"Check the API server at {configuration.host}, and the network path to it: {_first_line(error)}"
        raise ClusterError(message, code="cluster_unreachable") from None


def _first_line(error: Exception) -> str:
    if isinstance(error, TimeoutError):
        return "it does not answer"
    return str(error).partition("\n")[0].replace(" ssl:default [None]", "") or type(error).__name__
