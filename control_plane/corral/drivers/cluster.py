"""Connecting to the Kubernetes API, for deployments and for discovery. It needs the `kubernetes` extra."""

import os
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

import aiohttp
import msgspec
from kubernetes_asyncio import client, config

from corral.domain.errors import CorralError


class ClusterError(CorralError):
    """A call to the cluster failed. The message says what to change."""

    code = "cluster_not_configured"


class Refusal(msgspec.Struct):
    code: int
    message: str = ""


async def read_refusal(response: aiohttp.ClientResponse) -> Refusal:
    try:
        return Refusal(response.status, msgspec.json.decode(await response.read(), type=Refusal).message)
    except msgspec.DecodeError:
        return Refusal(response.status, response.reason or "")


def explain(refusal: Refusal, if_forbidden: str) -> ClusterError:
    advice = {401: "Renew the service account's token, or the credentials in KUBECONFIG", 403: if_forbidden}
    message = (
        f"{advice.get(refusal.code, 'Check the API server')}. Kubernetes answered {refusal.code}: {refusal.message}"
    )
    return ClusterError(message, code=f"cluster_{refusal.code}")


async def load_configuration(user: str) -> client.Configuration:
    in_cluster, path = os.environ.get("KUBERNETES_SERVICE_HOST"), os.environ.get("KUBECONFIG")
    if not (in_cluster or path):
        raise ClusterError(f"{user} needs a cluster: run Corral in a pod, or set KUBECONFIG")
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
async def connect(user: str) -> AsyncIterator[client.CoreV1Api]:
    """Credentials are read afresh each time, as they may have been renewed. `user` names the feature, for errors."""
    configuration = await load_configuration(user)
    try:
        async with client.ApiClient(configuration) as api:
            yield client.CoreV1Api(api)
    except (aiohttp.ClientError, OSError, msgspec.DecodeError) as error:
        message = f"Check the API server at {configuration.host}, and the network path to it: {_first_line(error)}"
        raise ClusterError(message, code="cluster_unreachable") from None


def _first_line(error: Exception) -> str:
    if isinstance(error, TimeoutError):
        return "it does not answer"
    return str(error).partition("\n")[0].replace(" ssl:default [None]", "") or type(error).__name__
