"""The encode, prefill and decode workers of a model that can serve requests together."""

from collections import Counter
from collections.abc import Container, Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from corral.domain.address import Address
from corral.domain.specs import DEPLOYMENT_SOURCE, Role
from corral.domain.workers import Handoff, Worker

_DEFAULT_BOOTSTRAP_PORT = 8998


class CompatibilityKey(NamedTuple):
    """Workers can hand a request to each other only if they agree on all of this."""

    runtime_type: str
    mode: str | None
    is_corral_worker: bool
    transport: str
    #: Two revisions may have other weights or another KV layout, which no probe can tell.
    revision: str = ""

    def __str__(self) -> str:
        transport = f"Corral's {self.transport} transfer" if self.is_corral_worker else self.transport
        engine = f"{self.runtime_type} over {self.mode}" + (f" with {transport}" if transport else "")
        return f"{engine} in {self.revision}" if self.revision else engine


@dataclass(frozen=True)
class DisaggregationGroup:
    key: CompatibilityKey
    workers: Sequence[Worker]

    def members(self, role: Role) -> list[Worker]:
        return [worker for worker in self.workers if worker.spec.worker_type == role and _can_fill_role(worker)]

    def unready_reason(self, failing: Container[str]) -> str | None:
        """Why it cannot serve every request."""

        def serving(role: Role) -> list[Worker]:
            return [worker for worker in self.members(role) if worker.status == "ready" and worker.id not in failing]

        if not any(worker.handoff for worker in self.workers):
            return "Corral cannot split a request over such workers, so register them as regular ones"
        needed: list[Role] = ["prefill", "decode"]
        if (prefills := serving("prefill")) and not any(map(has_vision_tower, prefills)):
            needed.append("encode")
        return ", and ".join(explain_absence(self.members(r), r) for r in needed if not serving(r)) or None


def form_groups(workers: Iterable[Worker]) -> list[DisaggregationGroup]:
    """Workers that have not been probed are in no group."""
    groups: dict[CompatibilityKey, list[Worker]] = {}
    for worker in workers:
        if worker.facts and worker.spec.worker_type != "regular":
            groups.setdefault(compatibility_key(worker), []).append(worker)
    return [DisaggregationGroup(key, members) for key, members in sorted(groups.items())]


def compatibility_key(worker: Worker) -> CompatibilityKey:
    assert worker.facts
    handoff, mode = worker.handoff or Handoff("rooms"), worker.endpoint.address.mode
    # The workers of `corral up` also pair with those that are added by hand.
    replica = worker.replica_of if worker.source == DEPLOYMENT_SOURCE else None
    revision = f"revision {replica.template} of {replica.deployment}" if replica else ""
    transport = handoff.transport or ""
    return CompatibilityKey(worker.facts.runtime_type, mode, handoff.is_corral_worker, transport, revision)


def has_vision_tower(worker: Worker) -> bool:
    """Whether it needs no encoder."""
    return not (worker.handoff and worker.handoff.language_only)


def explain_absence(workers: Sequence[Worker], role: Role) -> str:
    """Why none of a role's workers serves."""
    noun = "worker" if role == "regular" else f"{role} worker"
    why = ", which its prefill workers need since they have no vision tower" if role == "encode" else ""
    counts = Counter("quarantined" if worker.quarantine else worker.status for worker in workers)
    if not counts:
        return f"it has no {noun}{why}"
    if counts["ready"]:
        return f"every ready {noun} is failing its requests"
    return f"no {noun} is ready ({', '.join(f'{n} {status}' for status, n in sorted(counts.items()))}){why}"


def _can_fill_role(worker: Worker) -> bool:
    return worker.handoff is not None and (worker.spec.worker_type != "encode" or worker.handoff.has_encoders)


def bootstrap_address(source: Worker) -> Address:
    return Address("http", source.endpoint.address.host, source.bootstrap_port or _DEFAULT_BOOTSTRAP_PORT)
