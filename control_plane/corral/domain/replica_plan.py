"""Which replicas a deployment should add and retire now. The controller asks again in every round."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from corral.domain.deployment_status import DeploymentState
from corral.domain.deployments import Replica
from corral.domain.specs import ROLES, Role


@dataclass
class ReplicaPlan:
    #: The template and role of each new one.
    add: list[tuple[int, Role]] = field(default_factory=list)
    #: Each with the reason.
    retire: list[tuple[Replica, str]] = field(default_factory=list)


def plan(state: DeploymentState, cache_worth: Callable[[Replica], float], now: float) -> ReplicaPlan:
    planner = _Planner(state, cache_worth, now)
    for role in ROLES:
        planner.plan_role(role)
    return planner.result


class _Planner:
    def __init__(self, state: DeploymentState, cache_worth: Callable[[Replica], float], now: float) -> None:
        self.result = ReplicaPlan()
        self._state, self._deployment, self._cache_worth, self._now = state, state.deployment, cache_worth, now
        self._policy = state.deployment.target.spec.rollout

    def plan_role(self, role: Role) -> None:
        deployment = self._deployment
        live = [one for one in self._state.of(role) if one.is_live]
        if deployment.is_removing:
            self._retire(live, "its deployment is being removed")
            return
        new = [one for one in live if one.template == deployment.target.template]
        old = [one for one in live if one not in new and one.template in deployment.promoted]
        rejected = [one for one in live if one not in new and one not in old]
        wanted = deployment.wanted.get(role, 0)
        # A replica of a rejected revision is still better than none.
        has_better = any(self._state.is_ready(one) for one in live if one.template in deployment.promoted)
        has_room = len(live) - len(old) < wanted + self._policy.max_surge and self._policy.max_surge > 0
        keeps_ready = bool(wanted and has_room and not has_better)
        leaving = [one for one in rejected if not (keeps_ready and self._state.is_ready(one))]
        self._retire(leaving, "its revision was rolled back or superseded")
        if deployment.has_canary:
            self._add_canary(role, new, old, wanted)
        else:
            self._replace(role, new, old, wanted)

    def _add_canary(self, role: Role, new: list[Replica], old: list[Replica], wanted: int) -> None:
        deployment, has_canary = self._deployment, role in self._state.canary_roles
        kept = max(wanted - 1, 0) if has_canary and not self._policy.max_surge else wanted
        self._retire(self._least_useful(old, len(old) - kept), "fewer replicas are wanted")
        self._retire(self._least_useful(new, len(new) - has_canary), "fewer replicas are wanted")
        self._add(deployment.in_force.template, role, kept - len(old))
        if has_canary and not new and self._count_running(role) <= kept:
            self._add(deployment.target.template, role, 1)

    def _replace(self, role: Role, new: list[Replica], old: list[Replica], wanted: int) -> None:
        state, template = self._state, self._deployment.target.template
        extra = self._least_useful(new, len(new) - wanted)
        self._retire(extra, "fewer replicas are wanted")
        others = sum(one.template != template and not one.is_dead for one in state.of(role))
        self._add(template, role, min(wanted, wanted + self._policy.max_surge - others) - len(new))
        if role not in self._deployment.wanted and not state.has_all_replicas:
            return  # the new revision has other roles, whose numbers say nothing about this one's
        ready = sum(state.is_ready(one) for one in (*new, *old) if one not in extra)
        spare = ready - max(wanted - self._policy.max_unavailable, 0)
        for replica in self._least_useful(old, len(old)):
            if state.is_ready(replica) and (spare <= 0 or self._completes_its_revision(replica)):
                continue
            spare -= state.is_ready(replica)
            self._retire([replica], f"revision {self._deployment.target.number} replaces it")

    def _completes_its_revision(self, replica: Replica) -> bool:
        """Revisions never pair, so the old one keeps every role until the new one has them all."""
        state, retired = self._state, [one for one, _ in self.result.retire]
        peers = [one for one in state.of(replica.role, replica.template) if state.is_ready(one) and one not in retired]
        if replica.role == "regular" or len(peers) > 1 or not self._policy.max_surge:
            return False
        # A request chooses its encoders after its prefill worker.
        if replica.role == "encode" and state.of("prefill", replica.template):
            return True
        template = self._deployment.target.template
        return not all(state.count_ready(role, template) for role, count in self._deployment.wanted.items() if count)

    def _count_running(self, role: Role) -> int:
        """With those that are on their way out, since they still hold their GPUs."""
        return sum(not one.is_dead for one in self._state.of(role))

    def _least_useful(self, replicas: Sequence[Replica], count: int) -> list[Replica]:
        def usefulness(replica: Replica) -> tuple[bool, bool, float, float]:
            is_ready = self._state.is_ready(replica)
            return is_ready, not replica.is_blocked, self._cache_worth(replica) if is_ready else 0, -replica.created_at

        return sorted(replicas, key=usefulness)[:count] if count > 0 else []

    def _add(self, template: int, role: Role, count: int) -> None:
        failure = self._deployment.failure_of(template, role)
        if failure is None or self._now >= failure.retry_at:
            self.result.add += [(template, role)] * max(count, 0)

    def _retire(self, replicas: Sequence[Replica], reason: str) -> None:
        self.result.retire += [(replica, reason) for replica in replicas]
