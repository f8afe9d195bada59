"""The sets of a model's workers that can each serve a request whole."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple
from zlib import crc32

from corral.domain.groups import form_groups, has_vision_tower
from corral.domain.specs import Role
from corral.domain.workers import ReplicaOf, Worker
from corral.routing.pool import Pool
from corral.routing.request import RouteRequest


class CanaryShare(NamedTuple):
    """The share of a model's requests for the replicas of a revision that has not been promoted."""

    revision: ReplicaOf
    percent: float

    def takes(self, request: RouteRequest, credit: dict[ReplicaOf, float]) -> bool:
        """By count, beginning with the first, so that few requests try it too. A routing key stays on its side."""
        if key := request.routing_key:
            return crc32(key.encode(errors="replace")) % 10_000 < self.percent * 100
        if not self.percent:
            return False
        is_due, credit[self.revision] = divmod(
            credit[self.revision] + self.percent if self.revision in credit else 100, 100
        )
        return bool(is_due)


@dataclass(frozen=True)
class GroupPools:
    """A model's regular workers, or one disaggregation group's workers by role."""

    #: The regular or decode workers, whose output goes to the client.
    answering: Pool
    prefill: Pool | None = None
    #: The prefill workers that need no encode worker.
    vision_prefill: Pool | None = None
    encode: Pool | None = None
    canary: CanaryShare | None = None

    @property
    def has_ready(self) -> bool:
        return bool(self.answering.ready and self.prompt_pool.ready)

    @property
    def prompt_pool(self) -> Pool:
        """The workers that compute the prompt."""
        return self.prefill or self.answering

    def has_room(self, request: RouteRequest, kept_free: int = 0) -> bool:
        return self.answering.has_room(request, kept_free) and (not self.prefill or self.prefill.has_room(request))

    def score(self, request: RouteRequest) -> tuple[bool, bool, bool, int] | None:
        """Higher is better. None if the group cannot take the request."""
        if self.canary and request.has_left_canary:
            return None
        ranks = self.answering.candidates(request)
        if not ranks or (self.prefill and not self.prefill.candidates(request)):
            return None
        priority = ranks.ranks[0].target.worker.spec.priority
        return self.prompt_pool_for(request) is not None, self.has_ready, self.has_room(request), priority

    def prompt_pool_for(self, request: RouteRequest) -> Pool | None:
        """The workers that can compute this request's prompt, images included."""
        if not (request.may_have_images and self.encode and self.vision_prefill) or self.encode.candidates(request):
            return self.prompt_pool
        return self.vision_prefill if self.vision_prefill.candidates(request) else None


def form_pools(
    workers: Sequence[Worker], canary: CanaryShare | None, pool: Callable[[Sequence[Worker], Role, Hashable], Pool]
) -> Iterator[GroupPools]:
    """`pool` is also given what tells the group from the model's others."""
    revision = canary.revision if canary else None
    if regular := [worker for worker in workers if worker.spec.worker_type == "regular"]:
        yield GroupPools(pool(regular, "regular", revision), canary=canary)
    for group in form_groups(workers):
        roles: tuple[Role, ...] = ("decode", "prefill", "encode")
        decode, prefill, encode = (pool(group.members(role), role, (group.key, revision)) for role in roles)
        vision_prefill = pool(
            list(filter(has_vision_tower, group.members("prefill"))), "prefill", (group.key, revision)
        )
        yield GroupPools(decode, prefill, vision_prefill, encode, canary)
