"""The pod of a replica."""

from typing import Any

from corral.drivers import presets
from corral.drivers.base import Launch
from corral.drivers.presets import EngineCommand

#: The first repeats the pod's name, so that a copy of a pod is not taken for one that Corral made.
REPLICA_LABEL, UID_LABEL = "corral-replica", "corral-deployment-uid"
ENGINE, PORT, BOOTSTRAP_PORT = "corral-engine", "corral-port", "corral-bootstrap-port"
CONTAINER = "engine"


def manifest(launch: Launch) -> dict[str, Any]:
    spec, role, place = launch.spec, launch.role, launch.spec.kubernetes
    assert place
    port = presets.fixed_port(spec, role) or place.port or presets.USUAL_PORTS[spec.engine_kind]
    command = EngineCommand(spec, role, "0.0.0.0", port, presets.USUAL_BOOTSTRAP_PORT)
    security = {"seccompProfile": {"type": "RuntimeDefault"}} | (
        {"runAsNonRoot": True} if spec.engine == "corral" else {}
    )
    own = {
        "automountServiceAccountToken": False,
        "enableServiceLinks": False,  # a Service named corral would set CORRAL_PORT to a URL
        "securityContext": security,
        "containers": [_container(command, place.image)],
    }
    # A container with no image can only be meant as more fields of the engine's.
    containers = [
        one if "image" in one and "name" in one else one | {"name": CONTAINER}
        for one in place.pod.get("containers", ())
    ]
    labels = {
        "app.kubernetes.io/managed-by": "corral",
        "corral-deployment": launch.deployment.name[:63].rstrip("_.-"),
        "corral-role": role,
        REPLICA_LABEL: launch.name,
        UID_LABEL: launch.deployment.uid,
    }
    annotations = {
        ENGINE: spec.engine_kind,
        PORT: str(port),
        BOOTSTRAP_PORT: str(command.registered_bootstrap_port or ""),
    }
    return {
        "apiVersion": "v1",
        "kind": "Pod",
        "metadata": {"name": launch.name, "labels": labels, "annotations": annotations},
        # Corral replaces a replica that dies, so that each process is checked before it gets requests.
        "spec": _merged(own, place.pod | {"containers": containers}) | {"restartPolicy": "Never"},
    }


def _container(command: EngineCommand, image: str) -> dict[str, Any]:
    # Kubernetes would replace $(NAME) by a variable.
    program, *arguments = (word.replace("$", "$$") for word in command.words(["corral", "worker"]))
    env: list[dict[str, Any]] = [{"name": name, "value": value} for name, value in command.variables.items()]
    if command.uses_nixl:
        env.append({"name": presets.NIXL_HOST_VARIABLE, "valueFrom": {"fieldRef": {"fieldPath": "status.podIP"}}})
    gpus = command.spec.by_role[command.role].gpus
    # llama.cpp's images have the program as their entry point, and not on their PATH.
    words = {"args": arguments} if command.spec.engine == "llamacpp" else {"command": [program], "args": arguments}
    return {
        "name": CONTAINER,
        "image": image,
        **words,
        "env": env,
        "ports": [{"name": "engine", "containerPort": command.port}],
        "resources": {"limits": {"nvidia.com/gpu": gpus}} if gpus else {},
        "securityContext": {"allowPrivilegeEscalation": False, "capabilities": {"drop": ["ALL"]}},
        "terminationMessagePolicy": "FallbackToLogsOnError",
    }


def _merged(own: Any, given: Any) -> Any:
    """Mappings merge by key, and lists of named items by name. Anything else is replaced."""
    if isinstance(own, dict) and isinstance(given, dict):
        return own | {key: _merged(own.get(key), value) for key, value in given.items()}
    if isinstance(own, list) and isinstance(given, list) and all(map(_has_name, own + given)):
        items = {item["name"]: item for item in own}
        for item in given:
            items[item["name"]] = _merged(items.get(item["name"]), item)
        return list(items.values())
    return given


def _has_name(item: Any) -> bool:
    return isinstance(item, dict) and isinstance(item.get("name"), str)
