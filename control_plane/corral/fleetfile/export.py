"""The registry, written as a fleet file."""

from collections.abc import Iterable, Mapping
from typing import Any

import msgspec
import yaml

from corral.domain.specs import ModelSettings
from corral.domain.workers import Worker
from corral.fleetfile.format import ROLE_SETS, WorkerEntry

_SET_OF_ROLE = {role: key for key, role in ROLE_SETS.items()}
_DEFAULTS = msgspec.to_builtins(WorkerEntry(""))


def to_document(workers: Iterable[Worker], models: Mapping[str, ModelSettings]) -> dict[str, Any]:
    pools: dict[str, dict[str, list[Any]]] = {}
    for worker in workers:
        role_set = pools.setdefault(worker.spec.pool, {}).setdefault(_SET_OF_ROLE[worker.spec.worker_type], [])
        role_set.append(_entry(worker))
    settings = {name: {k: v for k, v in msgspec.to_builtins(models[name]).items() if v} for name in sorted(models)}
    return {"pools": dict(sorted(pools.items())), "models": settings}


def to_yaml(document: Any) -> str:
    return yaml.safe_dump(document, sort_keys=False, allow_unicode=True)


def _entry(worker: Worker) -> str | dict[str, Any]:
    fields = msgspec.to_builtins(worker.spec) | {"api_key_env": worker.api_key_env}
    given = {name: fields[name] for name, default in _DEFAULTS.items() if fields[name] != default}
    return given if len(given) > 1 else worker.spec.url
