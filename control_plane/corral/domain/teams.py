"""The encode, prefill and decode workers of a model that can serve requests together."""

from collections import Counter
from collections.abc import Container, Iterable, Sequence
from dataclasses import dataclass

from corral.domain.specs import Role
from corral.domain.workers import Worker


@dataclass(frozen=True)
class Team:
    #: What its workers have in common, in words: one engine, one protocol, and one way to move data.
    family: str
    workers: Sequence[Worker]

    def members(self, role: Role) -> list[Worker]:
        return [worker for worker in self.workers if worker.spec.worker_type == role and _can_play(worker)]

    def flaw(self, failing: Container[str]) -> str | None:
        """Why it cannot serve every request."""

        def serving(role: Role) -> list[Worker]:
            return [worker for worker in self.members(role) if worker.status == "ready" and worker.id not in failing]

        if not any(worker.handoff for worker in self.workers):
            return "Corral cannot split a request over such workers, so register them as regular ones"
        needed: list[Role] = ["prefill", "decode"]
        if (prefills := serving("prefill")) and not any(map(has_tower, prefills)):
            needed.append("encode")
        return ", and ".join(explain_absence(self.members(r), r) for r in needed if not serving(r)) or None


def form_teams(workers: Iterable[Worker]) -> list[Team]:
    """Of those workers that have been probed."""
    families: dict[str, list[Worker]] = {}
    for worker in workers:
        if worker.facts and worker.spec.worker_type != "regular":
            transport = f" with {worker.handoff.transport}" if worker.handoff and worker.handoff.transport else ""
            family = f"{worker.facts.runtime_type} over {worker.endpoint.address.mode}{transport}"
            families.setdefault(family, []).append(worker)
    return [Team(family, members) for family, members in sorted(families.items())]


def has_tower(worker: Worker) -> bool:
    """Whether it needs no encoder."""
    return not (worker.handoff and worker.handoff.language_only)


def explain_absence(workers: Sequence[Worker], role: Role) -> str:
    """Why none of a role's workers serves."""
    noun = "worker" if role == "regular" else f"{role} worker"
    why = ", which its prefill workers need since they have no vision tower" if role == "encode" else ""
    counts = Counter(worker.status for worker in workers)
    if not counts:
        return f"it has no {noun}{why}"
    if counts["ready"]:
        return f"every ready {noun} is failing its requests"
    return f"no {noun} is ready ({', '.join(f'{n} {status}' for status, n in sorted(counts.items()))}){why}"


def _can_play(worker: Worker) -> bool:
    return worker.handoff is not None and (worker.spec.worker_type != "encode" or worker.handoff.has_encoders)
