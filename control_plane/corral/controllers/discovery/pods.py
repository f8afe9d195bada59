"""Which pods are selected, and the workers that their labels and SMG's annotations ask for."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field

import msgspec
from msgspec import Struct

from corral.domain.address import Address
from corral.domain.decoding import convert
from corral.domain.errors import InvalidRequest
from corral.domain.specs import Role, WorkerSpec
from corral.drivers.pod_manifests import REPLICA_LABEL

SELECTOR_FLAGS: dict[Role, str] = {
    "regular": "--selector",
    "encode": "--encode-selector",
    "prefill": "--prefill-selector",
    "decode": "--decode-selector",
}
_WORKER_PORTS = "smg.ai/worker-ports"
_BOOTSTRAP_PORT = "sglang.ai/bootstrap-port"
_KV_CONNECTOR = "smg.ai/kv-connector"
_KV_ENGINE_ID = "smg.ai/kv-engine-id"
_MAX_PORTS = 64
_SHOWN_CHARACTERS = 80


@dataclass(frozen=True)
class Selection:
    #: The labels that a role's pods have. There is at least one role, and each has at least one label.
    selectors: Mapping[Role, Mapping[str, str]]
    #: None for all.
    namespace: str | None
    default_port: int
    #: `namespace`, `label:KEY` or `annotation:KEY`.
    model_id_from: str | None
    api_key: str | None = field(default=None, repr=False)

    def roles_of(self, labels: Mapping[str, str]) -> list[Role]:
        return [role for role, wanted in self.selectors.items() if wanted.items() <= labels.items()]

    @property
    def label_selector(self) -> str:
        """One query that every role's pods meet. With one watch for all, a pod never vanishes as it changes roles."""
        selectors = self.selectors.values()
        shared = set.intersection(*map(set, selectors))
        return ",".join(f"{key} in ({','.join(sorted({s[key] for s in selectors}))})" for key in sorted(shared))

    @property
    def place(self) -> str:
        return f"the namespace {self.namespace}" if self.namespace else "all namespaces"

    def as_flags(self) -> str:
        return " ".join(
            " ".join([SELECTOR_FLAGS[role], *(f"{key}={value}" for key, value in labels.items())])
            for role, labels in self.selectors.items()
        )


class Metadata(Struct, rename="camel"):
    uid: str = ""
    name: str = ""
    namespace: str = ""
    resource_version: str = ""
    creation_timestamp: str | None = None
    deletion_timestamp: str | None = None
    labels: dict[str, str] = {}
    annotations: dict[str, str] = {}
    next_page: str | None = msgspec.field(default=None, name="continue")


class Condition(Struct):
    type: str
    status: str


class PodStatus(Struct):
    phase: str = ""
    ip: str = msgspec.field(default="", name="podIP")
    conditions: list[Condition] = []


class PodDocument(Struct):
    metadata: Metadata
    status: PodStatus = msgspec.field(default_factory=PodStatus)


@dataclass(frozen=True)
class Pod:
    uid: str
    #: With its namespace.
    name: str
    created: str
    is_ready: bool
    is_terminating: bool
    #: There are none until it has an address, or if it has an error.
    specs: tuple[WorkerSpec, ...]
    #: What is wrong with its labels or annotations.
    error: str | None


def read(document: PodDocument, selection: Selection) -> Pod | None:
    """None for a pod that no selector matches, that is a deployment's replica, or that has ended for good."""
    metadata, status = document.metadata, document.status
    roles = selection.roles_of(metadata.labels)
    if not roles or REPLICA_LABEL in metadata.labels or status.phase in ("Succeeded", "Failed"):
        return None
    try:
        specs, problem = _specs(document, _only(roles), selection) if status.ip else (), None
    except InvalidRequest as error:
        specs, problem = (), error.message
    return Pod(
        uid=metadata.uid,
        name=f"{metadata.namespace}/{metadata.name}",
        created=metadata.creation_timestamp or "",
        is_ready=status.phase == "Running" and any((c.type, c.status) == ("Ready", "True") for c in status.conditions),
        is_terminating=metadata.deletion_timestamp is not None,
        specs=specs,
        error=problem,
    )


def _only(roles: list[Role]) -> Role:
    if len(roles) > 1:
        flags = " and ".join(SELECTOR_FLAGS[role] for role in roles)
        raise InvalidRequest(f"It matches {flags}; change its labels so that it matches one")
    return roles[0]


def _specs(document: PodDocument, role: Role, selection: Selection) -> tuple[WorkerSpec, ...]:
    metadata = document.metadata
    ports = _ports(metadata, _WORKER_PORTS) or [selection.default_port]
    if len(set(ports)) < len(ports) or len(ports) > _MAX_PORTS:
        raise _bad_annotation(metadata, _WORKER_PORTS, f"list each port once, and at most {_MAX_PORTS}")
    # Pods of all roles often share a template, so a decode pod's bootstrap port is no mistake.
    bootstrap_ports = _ports(metadata, _BOOTSTRAP_PORT) if role in ("encode", "prefill") else []
    engine_ids = _items(metadata, _KV_ENGINE_ID)
    for annotation, values in ((_BOOTSTRAP_PORT, bootstrap_ports), (_KV_ENGINE_ID, engine_ids)):
        if len(values) not in (0, 1, len(ports)):
            raise _bad_annotation(metadata, annotation, f"give one value, or one for each port in {_WORKER_PORTS}")
    model_id = _model_id(metadata, selection.model_id_from)
    specs = []
    for index, port in enumerate(ports):
        fields = {
            "url": Address(None, document.status.ip, port).url,
            "worker_type": role,
            "labels": {"smg.ai/pod-name": metadata.name, "smg.ai/pod-uid": metadata.uid},
            "models": [{"id": model_id}] if model_id else [],
            "bootstrap_port": bootstrap_ports[index % len(bootstrap_ports)] if bootstrap_ports else None,
            "kv_connector": metadata.annotations.get(_KV_CONNECTOR, "").strip() or None,
            "kv_engine_id": engine_ids[index % len(engine_ids)] if engine_ids else None,
        }
        try:
            specs.append(convert(fields, WorkerSpec).normalized())
        except InvalidRequest as error:
            origins = {"kv_connector": _KV_CONNECTOR, "kv_engine_id": _KV_ENGINE_ID}
            origin = origins.get(error.param or "") or "what --model-id-from names"
            cause = (
                "A name must be one line of up to 512 characters" if error.code == "invalid_value" else error.message
            )
            raise InvalidRequest(f"{cause}; change {origin}") from None
    return tuple(specs)


def _model_id(metadata: Metadata, source: str | None) -> str:
    kind, _, key = (source or "").partition(":")
    if kind == "namespace":
        return metadata.namespace
    return {"label": metadata.labels, "annotation": metadata.annotations}.get(kind, {}).get(key, "").strip()


def _items(metadata: Metadata, annotation: str) -> list[str]:
    text = metadata.annotations.get(annotation)
    return [] if text is None else [item.strip() for item in text.split(",")]


def _ports(metadata: Metadata, annotation: str) -> list[int]:
    items = _items(metadata, annotation)
    if not all(re.fullmatch(r"[0-9]{1,5}", item) and 1 <= int(item) <= 65535 for item in items):
        raise _bad_annotation(metadata, annotation, "give ports from 1 to 65535, with commas between")
    return [int(item) for item in items]


def _bad_annotation(metadata: Metadata, annotation: str, advice: str) -> InvalidRequest:
    shown = metadata.annotations[annotation][:_SHOWN_CHARACTERS]
    return InvalidRequest(f"Its annotation {annotation} is {shown!r}; {advice}")
