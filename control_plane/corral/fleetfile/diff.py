"""The difference between a desired fleet and the registry, as the API shows it."""

import hashlib
from typing import Any, Literal

import msgspec
from msgspec import Struct

from corral.domain.workers import Status

HIDDEN = "(hidden)"


class FieldChange(Struct):
    old: Any
    new: Any


class WorkerChange(Struct):
    url: str
    worker_id: str | None
    fields: dict[str, FieldChange]


class ModelChange(Struct):
    id: str
    fields: dict[str, FieldChange]


class DeclarationChange(Struct):
    """Of a deployment, a route, a workflow or a notification."""

    id: str
    action: Literal["add", "change", "remove"]
    fields: dict[str, FieldChange]


class UnreadyWorker(Struct):
    url: str
    worker_id: str
    status: Status
    reason: str | None
    #: Whether the apply probes it again.
    is_retried: bool = False


class Diff(Struct):
    added: list[WorkerChange] = []
    changed: list[WorkerChange] = []
    removed: list[WorkerChange] = []
    #: Workers that only pruning would remove.
    unlisted: list[WorkerChange] = []
    unchanged: int = 0
    #: Unlisted workers that came from another source, and so stay.
    others: int = 0
    models: list[ModelChange] = []
    warning: str | None = None
    workflows: list[DeclarationChange] = []
    notifications: list[DeclarationChange] = []
    #: Deployments, model settings and other declarations that only pruning would remove, each as `KIND NAME`.
    unlisted_settings: list[str] = []
    #: Those of `others` that were added by hand or by a flag.
    strays: list[WorkerChange] = []
    #: Listed workers that came from another source, and that only adopting would take over.
    adoptable: list[WorkerChange] = []
    #: Listed workers that do not serve as declared.
    unready: list[UnreadyWorker] = []
    #: The models, aliases and routes that `warning` is about.
    unserved: list[str] = []
    routes: list[DeclarationChange] = []
    #: One for each target of a route that nothing serves yet.
    route_warnings: list[str] = []
    deployments: list[DeclarationChange] = []
    #: Listed deployments that are not as declared, and settings that miss the deployment that they seem meant for.
    deployment_warnings: list[str] = []

    @property
    def is_empty(self) -> bool:
        return not any(self._changes)

    @property
    def has_drift(self) -> bool:
        return not self.is_empty or bool(self.unlisted or self.unlisted_settings)

    @property
    def fingerprint(self) -> str:
        """Of what an operator agrees to: the changes, and the harm that they do."""
        return hashlib.sha256(msgspec.json.encode([self._changes, self.warning], order="sorted")).hexdigest()

    @property
    def _changes(self) -> list[Any]:
        declared = [self.models, self.routes, self.workflows, self.notifications, self.deployments]
        return [self.added, self.changed, self.removed, *declared]


def changed_fields(old: Any, new: Any, path: str = "") -> dict[str, FieldChange]:
    """By dotted path, as in `labels.zone`."""
    old, new = msgspec.to_builtins(old), msgspec.to_builtins(new)
    if not (isinstance(old, dict) and isinstance(new, dict)):
        return {} if old == new else {path: FieldChange(old, new)}
    changes: dict[str, FieldChange] = {}
    for name in old | new:
        if old.get(name) != new.get(name):
            changes |= changed_fields(old.get(name), new.get(name), f"{path}.{name}" if path else name)
    return changes
