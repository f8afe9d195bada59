"""Replicas as pods. Corral creates and deletes them, and the cluster places them."""

from collections.abc import Collection, Sequence
from contextlib import suppress
from typing import Any

import aiohttp
import msgspec

from corral.domain.deployment_rights import DeploymentRights
from corral.domain.deployments import Deployment
from corral.drivers import cluster
from corral.drivers.base import LOG_TAIL_BYTES, CannotStart, Driver, Launch, Observation
from corral.drivers.cluster import ClusterError
from corral.drivers.pod_manifests import CONTAINER, REPLICA_LABEL, UID_LABEL, manifest
from corral.drivers.pod_states import Pod, PodList

USER = "--deployment-namespaces"
_RAW: dict[str, Any] = {"_preload_content": False, "_request_timeout": aiohttp.ClientTimeout(total=20, connect=5)}
_LOG_LINES = 500


class KubernetesDriver(Driver):
    """It lists, where discovery watches: a list is never behind, so a pod that is missing from it is gone."""

    name = "kubernetes"
    poll_secs = 1.0

    def __init__(self, namespaces: tuple[str, ...]) -> None:
        self.allowed = namespaces
        self._pods: dict[str, Pod] = {}

    async def observe(self, deployments: Sequence[Deployment]) -> Observation:
        uids, pods, errors = {one.uid for one in deployments}, dict[str, Pod](), dict[str, str]()
        # An earlier revision may have had another namespace.
        known = {pod.metadata.namespace for pod in self._pods.values()}
        for namespace in known.union(*map(_namespaces, deployments)):
            try:
                pods |= await self._list(namespace, uids)
            except ClusterError as error:
                errors |= {one.name: error.message for one in deployments if namespace in _namespaces(one)}
                pods |= {name: pod for name, pod in self._pods.items() if pod.metadata.namespace == namespace}
        self._pods = pods
        return Observation({name: pod.instance for name, pod in pods.items()}, errors)

    async def start(self, launch: Launch) -> None:
        if refused := DeploymentRights(namespaces=self.allowed).refusal(launch.spec):
            raise CannotStart(refused[1])
        assert launch.spec.kubernetes
        namespace, options = launch.spec.kubernetes.namespace, {"field_validation": "Strict", **_RAW}
        # If the outcome is unknown, the next list tells.
        with suppress(ClusterError):
            async with cluster.connect(USER) as core:
                create: Any = core.create_namespaced_pod
                async with await create(namespace, manifest(launch), **options) as response:
                    # 409 says that an earlier try has made it.
                    if 400 <= response.status < 500 and response.status not in (409, 429):
                        refusal = await cluster.read_refusal(response)
                        raise CannotStart(f"Kubernetes refused its pod with {refusal.code}: {refusal.message[:2000]}")

    async def stop(self, name: str) -> None:
        metadata = self._pods[name].metadata
        if metadata.deletion_timestamp:
            return
        async with cluster.connect(USER) as core:
            delete: Any = core.delete_namespaced_pod
            only_this_pod = {"preconditions": {"uid": metadata.uid}}
            async with await delete(name, metadata.namespace, body=only_this_pod, **_RAW) as response:
                if not response.ok and response.status not in (404, 409):
                    advice = f"Let Corral's account delete pods in {metadata.namespace}"
                    raise cluster.explain(await cluster.read_refusal(response), advice)

    async def read_log(self, name: str) -> str | None:
        pod = self._pods[name]
        with suppress(ClusterError):
            async with cluster.connect(USER) as core:
                read: Any = core.read_namespaced_pod_log
                options = {"container": CONTAINER, "tail_lines": _LOG_LINES, "limit_bytes": 16 * LOG_TAIL_BYTES}
                async with await read(name, pod.metadata.namespace, **options, **_RAW) as response:
                    if response.ok and (content := await response.read()):
                        return str(content[-LOG_TAIL_BYTES:].decode(errors="replace"))
        return pod.last_words

    async def _list(self, namespace: str, uids: Collection[str]) -> dict[str, Pod]:
        async with cluster.connect(USER) as core:
            list_pods: Any = core.list_namespaced_pod
            async with await list_pods(namespace, label_selector=UID_LABEL, **_RAW) as response:
                if not response.ok:
                    advice = f"Let Corral's account list, create and delete pods in {namespace}"
                    raise cluster.explain(await cluster.read_refusal(response), advice)
                pods = msgspec.json.decode(await response.read(), type=PodList).items
        return {pod.metadata.name: pod for pod in pods if _is_own(pod, uids)}


def _is_own(pod: Pod, uids: Collection[str]) -> bool:
    labels = pod.metadata.labels
    return labels.get(UID_LABEL) in uids and labels.get(REPLICA_LABEL) == pod.metadata.name


def _namespaces(deployment: Deployment) -> set[str]:
    places = (revision.spec.kubernetes for revision in (deployment.target, deployment.stable) if revision)
    return {place.namespace for place in places if place}
