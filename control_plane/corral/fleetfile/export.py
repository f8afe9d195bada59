"""The registry, written as a fleet file."""

from collections.abc import Iterable, Mapping
from typing import Any

import msgspec
import yaml

from corral.domain.declarations import DeclaredWorkflow, Notification, with_params_as_text
from corral.domain.deployment_specs import DeploymentSpec, as_document
from corral.domain.routes import Route
from corral.domain.specs import ModelSettings
from corral.domain.workers import Worker
from corral.fleetfile.format import ROLE_SETS, WorkerEntry

_SET_OF_ROLE = {role: key for key, role in ROLE_SETS.items()}
_DEFAULTS = msgspec.to_builtins(WorkerEntry(""))


def to_document(
    workers: Iterable[Worker],
    models: Mapping[str, ModelSettings],
    workflows: Mapping[str, DeclaredWorkflow] = {},
    notifications: Iterable[Notification] = (),
    routes: Mapping[str, Route] = {},
    deployments: Mapping[str, DeploymentSpec] = {},
) -> dict[str, Any]:
    pools: dict[str, dict[str, list[Any]]] = {}
    for worker in workers:
        role_set = pools.setdefault(worker.spec.pool, {}).setdefault(_SET_OF_ROLE[worker.spec.worker_type], [])
        role_set.append(_entry(worker))
    document = {
        "pools": dict(sorted(pools.items())),
        "models": {name: _settings(models[name]) for name in sorted(models)},
    }
    declared = {
        "deployments": {name: as_document(spec) for name, spec in deployments.items()},
        "routes": msgspec.to_builtins(routes),
        "workflows": {name: with_params_as_text(msgspec.to_builtins(one)) for name, one in workflows.items()},
        "notifications": msgspec.to_builtins(list(notifications)),
    }
    return document | {section: value for section, value in declared.items() if value}


def to_yaml(document: Any) -> str:
    return yaml.safe_dump(document, sort_keys=False, allow_unicode=True)


def _settings(settings: ModelSettings) -> dict[str, Any]:
    # An empty list of checks turns the built-in one off.
    return {
        name: value
        for name, value in msgspec.to_builtins(settings).items()
        if value or (name == "checks" and value is not None)
    }


def _entry(worker: Worker) -> str | dict[str, Any]:
    fields = msgspec.to_builtins(worker.spec) | {"api_key_env": worker.api_key_env}
    given = {name: fields[name] for name, default in _DEFAULTS.items() if fields[name] != default}
    return given if len(given) > 1 else worker.spec.url
