"""The shape of a fleet file, and the desired fleet that it stands for."""

from dataclasses import dataclass, field
from typing import Annotated, Any

import msgspec
from msgspec import Meta

from corral.domain.decoding import Input
from corral.domain.specs import ModelSettings, Name, Role, WorkerFields, WorkerRequest, WorkerSpec
from corral.fleetfile.problems import Place, Problem

#: A pool's keys, and the role of the workers under each.
ROLE_SETS: dict[str, Role] = {
    "workers": "regular",
    "encode": "encode",
    "prefill": "prefill",
    "decode": "decode",
}
#: Top-level keys with this prefix are ignored, so they can hold YAML anchors.
EXTENSION_PREFIX = "x-"
ENVELOPE_TYPE = "application/vnd.corral.fleet+json"

VariableName = Annotated[
    str,
    Meta(pattern=r"^[A-Za-z_][A-Za-z0-9_]*$", description="The environment variable with the engine's key."),
]


class WorkerEntry(WorkerFields, frozen=True):
    """One worker, or a set of them if the URL has braces."""

    api_key_env: VariableName | None = None

    synonyms = WorkerRequest.synonyms
    unsupported = WorkerRequest.unsupported


class Pool(Input, frozen=True):
    workers: tuple[str | WorkerEntry, ...] = ()
    encode: tuple[str | WorkerEntry, ...] = ()
    prefill: tuple[str | WorkerEntry, ...] = ()
    decode: tuple[str | WorkerEntry, ...] = ()


class FleetFile(Input, frozen=True):
    """A Corral fleet: workers in pools, and each model's policy and aliases."""

    pools: dict[Name, Pool] = msgspec.field(default_factory=dict)
    models: dict[Name, ModelSettings] = msgspec.field(default_factory=dict)


class Envelope(Input, frozen=True):
    """What the CLI sends: the raw file, and its shell's values of the variables named by `api_key_env`."""

    file: bytes
    variables: dict[str, str] = msgspec.field(default_factory=dict)


@dataclass(frozen=True, slots=True)
class DesiredWorker:
    spec: WorkerSpec
    api_key_env: str | None
    place: Place
    key_place: Place


@dataclass
class DesiredFleet:
    #: By the identity of their address.
    workers: dict[str, DesiredWorker] = field(default_factory=dict)
    models: dict[str, tuple[ModelSettings, Place]] = field(default_factory=dict)
    #: The first entry of each role set, by pool.
    role_sets: dict[str, dict[Role, Place]] = field(default_factory=dict)
    #: Problems found while parsing. `diff.plan` reports them together with its own.
    problems: list[Problem] = field(default_factory=list)


def json_schema() -> dict[str, Any]:
    (_,), definitions = msgspec.json.schema_components([FleetFile])
    root = definitions.pop("FleetFile")
    root["properties"]["$schema"] = {"type": "string"}
    return {
        "$schema": "https://json-schema.org/draft/2020-12/schema",
        **root,
        "patternProperties": {f"^{EXTENSION_PREFIX}": {}},
        "$defs": definitions,
    }
