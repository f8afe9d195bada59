"""The workers of one model and role, and the policy that chooses among them."""

from collections.abc import Iterator, Sequence
from functools import cached_property

from corral.domain.specs import Role
from corral.routing.candidates import Candidates
from corral.routing.policies.base import Policy
from corral.routing.request import RouteRequest
from corral.routing.target import Rank, Shared, Target

_NOBODY: frozenset[Target] = frozenset()
_MAX_CACHED = 8


class Pool:
    def __init__(self, role: Role, targets: Sequence[Target], policy: Policy, shared: Shared) -> None:
        self.role = role
        self.targets = targets
        self.policy = policy
        self.ready = [target for target in targets if target.worker.status == "ready"]
        self.shared = shared
        self._troubled, self._full = shared.troubled, shared.full
        #: By the targets that are left out.
        self._cached: dict[frozenset[Target], Candidates] = {}

    def candidates(self, request: RouteRequest) -> Candidates:
        """Those of the highest priority that has any."""
        if not self.ready:
            # Fail open: if the prober finds them all down, its own network may be at fault.
            fail_open = [t for t in self.targets if t.worker.status == "not_ready" and t.answered_recently]
            return self._best_of([t for t in fail_open if not t.worker.quarantine and request.may_use(t)])
        if not (self._troubled or request.failed or request.unsupported_by):
            return self._all_but(_NOBODY)
        to_check = self.ready if request.unsupported_by else (*self._troubled, *request.failed)
        out = frozenset(target for target in to_check if not request.may_use(target))
        avoided = {target for target in self._troubled if target.is_in_cooldown}
        if request.is_suspect:
            # If two suspects met at a worker that died, both would be refused as poison.
            avoided.update(target for target in self.ready if target.suspects or target.is_stalled)
        return self._all_but(out | avoided) or self._all_but(out)

    def choose(self, request: RouteRequest) -> Rank:
        """If the policy's choice is full, it chooses again among those with room, unless a key pins the request."""
        candidates, rank, request.rank = self.candidates(request), request.rank, None
        rank = rank if rank and rank in candidates else self.policy.place(candidates, request)
        if rank.target not in self._full or self.policy.is_pinned(request):
            return rank
        with_room = list(self._with_room(request))
        return self.policy.place(self._best_of(with_room), request) if with_room else rank

    def has_free_slots(self, request: RouteRequest, count: int) -> bool:
        free = 0.0
        for target in self._with_room(request):
            if (free := free + target.limit - target.occupied) >= count:
                return True
        return not free

    def has_room(self, request: RouteRequest, kept_free: int = 0) -> bool:
        """True too if no worker can take the request, since then there is nothing to wait for."""
        if not (self._full or kept_free):
            return True
        free = 0.0
        for target in self._with_room(request):
            free += target.limit - target.occupied
            if free > kept_free or not target.all_in_flight:  # no engine idles while work waits
                return True
        return not any(map(request.may_use, self.ready))

    def _with_room(self, request: RouteRequest) -> Iterator[Target]:
        # One in cooldown has room only because it refuses work.
        avoids_cooldown = bool(self._troubled) and not all(target.is_in_cooldown for target in self.ready)
        for target in self.ready:
            if target not in self._full and request.may_use(target) and not (avoids_cooldown and target.is_in_cooldown):
                yield target

    def _all_but(self, out: frozenset[Target]) -> Candidates:
        if (found := self._cached.get(out)) is None:
            if len(self._cached) >= _MAX_CACHED:
                self._cached.clear()
            found = self._cached[out] = self._best_of([target for target in self.ready if target not in out])
        return found

    def _best_of(self, usable: list[Target]) -> Candidates:
        best = max((target.worker.spec.priority for target in usable), default=0)
        return Candidates([rank for t in usable if t.worker.spec.priority == best for rank in t.ranks], self._everyone)

    @cached_property
    def _everyone(self) -> list[Rank]:
        return [rank for target in self.targets for rank in target.ranks]
