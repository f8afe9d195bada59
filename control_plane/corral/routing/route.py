"""The ways in which one model can be served: by regular workers, or by a team."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import count

from corral.domain.errors import Unavailable
from corral.domain.snapshot import Model
from corral.domain.specs import Role
from corral.domain.teams import explain_absence, has_tower
from corral.domain.workers import Worker
from corral.prompts.tokenizer import Tokenizer
from corral.routing.policies.base import Policy
from corral.routing.request import RouteRequest
from corral.routing.target import Rank, Target


class Pool:
    """The workers that can take one leg, and the policy that chooses among them."""

    def __init__(self, targets: Sequence[Target], policy: Policy) -> None:
        self.targets = targets
        self.policy = policy
        by_priority: dict[int, list[Target]] = {}
        for target in targets:
            if target.worker.status == "ready":
                by_priority.setdefault(target.worker.spec.priority, []).append(target)
        self._tiers = [by_priority[priority] for priority in sorted(by_priority, reverse=True)]
        self.doubted = [target for target in targets if target.worker.status == "not_ready"]

    @property
    def has_ready(self) -> bool:
        return bool(self._tiers)

    def candidates(self, request: RouteRequest) -> Sequence[Rank]:
        # If the prober sees them all down, the fault may be the prober's.
        for tier in self._tiers or [[target for target in self.doubted if target.answered_lately]]:
            if usable := [rank for t in tier if not request.shuns(t) and t.admits() for rank in t.ranks]:
                return usable
        return []

    def choose(self, request: RouteRequest) -> Rank:
        return self.policy.choose(self.candidates(request), request)


@dataclass(frozen=True)
class Lane:
    #: Regular workers, or a team's decode workers.
    answering: Pool
    prefill: Pool | None = None
    #: The prefill workers that need no encoder.
    towers: Pool | None = None
    encode: Pool | None = None

    @property
    def has_ready(self) -> bool:
        return self.answering.has_ready and (self.prefill is None or self.prefill.has_ready)

    def standing(self, request: RouteRequest) -> tuple[bool, bool, int] | None:
        """Higher is better. None if it cannot take the request."""
        ranks = self.answering.candidates(request)
        if not ranks or (self.prefill and not self.prefill.candidates(request)):
            return None
        return self._prefill_pool(request) is not None, self.has_ready, ranks[0].target.worker.spec.priority

    def choose(self, request: RouteRequest) -> tuple[Rank, Rank | None]:
        prefill = (self._prefill_pool(request) or self.prefill).choose(request) if self.prefill else None
        return self.answering.choose(request), prefill

    def choose_encoders(self, request: RouteRequest, content_hashes: list[bytes], reader: Target) -> list[Rank]:
        if self.encode is None or not content_hashes:
            return []
        if self.encode.candidates(request):
            return [self.encode.choose(replace(request, content_hash=one)) for one in content_hashes]
        if has_tower(reader.worker):
            return []
        reason = explain_absence([target.worker for target in self.encode.targets], "encode")
        raise Unavailable(f"The model {request.model} cannot take images now: {reason}", code="no_available_workers")

    def _prefill_pool(self, request: RouteRequest) -> Pool | None:
        """The workers that can read this request's prompt, images included."""
        if not (request.may_have_images and self.encode and self.towers) or self.encode.candidates(request):
            return self.prefill or self.answering
        return self.towers if self.towers.candidates(request) else None


class Route:
    def __init__(
        self,
        model: Model,
        targets: Mapping[str, Target],
        tokenizers: Mapping[str, Tokenizer | None],
        policy_of: Callable[[Model, Role, str], Policy],
    ) -> None:
        def pool(workers: Sequence[Worker], role: Role, family: str) -> Pool:
            return Pool([targets[worker.id] for worker in workers], policy_of(model, role, family))

        self.model = model
        self.tokenizers = tokenizers
        regular = [worker for worker in model.workers if worker.spec.worker_type == "regular"]
        self._lanes = [Lane(pool(regular, "regular", ""))] if regular else []
        for team in model.teams:
            roles: tuple[Role, ...] = ("decode", "prefill", "encode")
            decode, prefill, encode = (pool(team.members(role), role, team.family) for role in roles)
            towers = pool(list(filter(has_tower, team.members("prefill"))), "prefill", team.family)
            self._lanes.append(Lane(decode, prefill, towers, encode))
        self._turns = count()

    @property
    def has_ready(self) -> bool:
        return any(lane.has_ready for lane in self._lanes)

    def choose_lane(self, request: RouteRequest) -> Lane:
        """Lanes of one standing share the requests by their numbers of answering workers."""
        lanes = self._best_lanes(request)
        if not lanes:
            reason = self.model.unready_reason or "the circuit of every ready worker is open"
            message = f"The model {self.model.id} cannot be served now: {reason}"
            raise Unavailable(message, code="no_available_workers", param="model")
        if len(lanes) > 1:
            sizes = [len(lane.answering.candidates(request)) for lane in lanes]
            turn = next(self._turns) % sum(sizes)
            for lane, size in zip(lanes, sizes, strict=True):
                if (turn := turn - size) < 0:
                    return lane
        return lanes[0]

    def can_move(self, request: RouteRequest) -> bool:
        return request.retries_left > 0 and any(lane.has_ready for lane in self._best_lanes(request))

    def _best_lanes(self, request: RouteRequest) -> list[Lane]:
        standings = [(lane.standing(request), lane) for lane in self._lanes]
        best = max((standing for standing, _ in standings if standing), default=None)
        return [lane for standing, lane in standings if best and standing == best]
