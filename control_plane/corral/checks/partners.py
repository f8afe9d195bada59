"""The workers that a check of one worker involves: its peers, and for a disaggregated worker its partners."""

import random

from corral.domain.groups import compatibility_key, has_vision_tower
from corral.domain.snapshot import Snapshot
from corral.domain.specs import Role
from corral.domain.workers import Worker

#: How many of a worker's peers are asked the same.
MAX_PEERS = 4
_MAX_PARTNER_SETS = 3


def ready_peers(worker: Worker, model_id: str, snapshot: Snapshot) -> list[Worker]:
    """The model's other ready workers of the same role, in random order."""
    model = snapshot.models.get(model_id)
    peers = [peer for peer in model.ready_workers(worker.spec.worker_type) if peer.id != worker.id] if model else []
    return random.sample(peers, len(peers))


def partner_sets(worker: Worker, model_id: str, snapshot: Snapshot, *, has_image: bool) -> list[list[Worker]]:
    """Each completes a request together with the worker, and they differ in every role that has a choice.

    A regular worker has one set, which is empty. There is none if some role has no worker yet.
    """
    own_role = worker.spec.worker_type
    if own_role == "regular":
        return [[]]
    model, key = snapshot.models.get(model_id), compatibility_key(worker)
    group = next((group for group in model.groups if group.key == key), None) if model else None

    def choices(role: Role) -> list[Worker]:
        members = [member for member in group.members(role) if member.id != worker.id] if group else []
        ready = [member for member in members if member.status == "ready"]
        # Or two partners that were quarantined together could never be released.
        found = ready or [member for member in members if worker.quarantine and member.quarantine]
        return random.sample(found, len(found))

    roles: tuple[Role, ...] = ("prefill", "decode")
    by_role = {role: choices(role) for role in roles if role != own_role}
    if has_image and own_role != "encode":
        encoders = choices("encode")
        if encoders or not all(map(has_vision_tower, by_role.get("prefill", [worker]))):
            by_role["encode"] = encoders
    if not all(by_role.values()):
        return []
    count = min(max(map(len, by_role.values())), _MAX_PARTNER_SETS)
    return [[members[index % len(members)] for members in by_role.values()] for index in range(count)]
