"""The shape of a fleet file, and the desired fleet that it stands for."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Annotated, Any

import msgspec
from msgspec import Meta

from corral.domain.applies import FleetText
from corral.domain.declarations import DeclaredWorkflow, Notification, Slug
from corral.domain.decoding import Input
from corral.domain.deployment_specs import DeploymentSpec
from corral.domain.routes import Route
from corral.domain.specs import ModelSettings, Name, Role, VariableName, WorkerFields, WorkerRequest, WorkerSpec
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
MAX_FILES = 1000
ENVELOPE_TYPE = "application/vnd.corral.fleet+json"
#: Gives the place of a field, by its path within one entry of the file.
Locate = Callable[[str | None], Place]
#: By id.
Receivers = dict[str, tuple[Notification, Locate]]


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
    """A Corral fleet: workers in pools, deployments, each model's settings, routes, workflows and notifications."""

    pools: dict[Name, Pool] = msgspec.field(default_factory=dict)
    deployments: dict[Slug, DeploymentSpec] = msgspec.field(default_factory=dict)
    models: dict[Name, ModelSettings] = msgspec.field(default_factory=dict)
    routes: dict[Name, Route] = msgspec.field(default_factory=dict)
    workflows: dict[Slug, DeclaredWorkflow] = msgspec.field(default_factory=dict)
    notifications: tuple[Notification, ...] = ()


class File(Input, frozen=True):
    name: Annotated[str, Meta(max_length=4096, pattern=r"^[^\x00-\x1f]*$(?!\n)")]
    content: bytes


class Variables(Input, frozen=True):
    """The caller's values of the variables that the files name."""

    variables: dict[str, str] = msgspec.field(default_factory=dict)


class Envelope(Variables, frozen=True):
    """What the CLI sends: the raw files. Earlier versions send one `file`."""

    file: bytes = b""
    files: Annotated[tuple[File, ...], Meta(max_length=MAX_FILES)] = ()

    @property
    def all_files(self) -> tuple[File, ...]:
        return self.files or (File("", self.file),)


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
    deployments: dict[str, tuple[DeploymentSpec, Locate]] = field(default_factory=dict)
    models: dict[str, tuple[ModelSettings, Place]] = field(default_factory=dict)
    routes: dict[str, tuple[Route, Locate]] = field(default_factory=dict)
    workflows: dict[str, tuple[DeclaredWorkflow, Locate]] = field(default_factory=dict)
    #: None if no file has such a section.
    notifications: Receivers | None = None
    #: The first entry of each role set, by pool.
    role_sets: dict[str, dict[Role, Place]] = field(default_factory=dict)
    #: Problems found while parsing. `diff.plan` reports them together with its own.
    problems: list[Problem] = field(default_factory=list)
    #: What it was read from. Flags have none.
    files: list[FleetText] = field(default_factory=list)

    def variables(self) -> Iterator[str]:
        """The names of the environment variables that it takes secrets from."""
        yield from filter(None, (worker.api_key_env for worker in self.workers.values()))
        hooks = [hook for workflow, _ in self.workflows.values() for _, hook in workflow.webhooks()]
        for hook in (*hooks, *(notification for notification, _ in (self.notifications or {}).values())):
            yield from hook.variables.values()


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
