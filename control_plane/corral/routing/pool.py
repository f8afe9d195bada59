"""The workers of one model and role, and the policy that chooses among them."""

from collections.abc import Collection, Sequence
from functools import cached_property

from corral.domain.specs import Role
from corral.routing.candidates import Candidates
from corral.routing.policies.base import Policy
from corral.routing.request import RouteRequest
from corral.routing.target import Rank, Target

_NOBODY: frozenset[Target] = frozenset()
_MAX_CACHED = 8


class Pool:
    def __init__(self, role: Role, targets: Sequence[Target], policy: Policy, troubled: Collection[Target]) -> None:
        self.role = role
        self.targets = targets
        self.policy = policy
        self.ready = [target for target in targets if target.worker.status == "ready"]
        self._troubled = troubled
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
        return self.policy.place(self.candidates(request), request)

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
