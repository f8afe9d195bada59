"""A deployment beside its replicas and their workers: how far it has got, and what is in its way."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

from msgspec.structs import replace

from corral.domain.deployment_specs import Autoscaling, most_replicas
from corral.domain.deployments import Deployment, DeploymentRouting, Replica
from corral.domain.routes import Route
from corral.domain.specs import Role
from corral.domain.workers import Worker

Status = Literal["ready", "scaling", "rolling_out", "idle", "stopped", "failing", "removing"]
ReplicaStatus = Literal[
    "starting", "blocked", "ready", "not_ready", "draining", "drained", "stopping", "failed", "stopped"
]

_NO_CONTROLLER = {
    "local": "no Corral process with --local-engines is running its jobs part",
    "kubernetes": "no Corral process with --deployment-namespaces is running its jobs part",
    "up": "`corral up` is not running",
}


@dataclass(frozen=True)
class DeploymentState:
    deployment: Deployment
    #: Those that have not ended, oldest first.
    replicas: Sequence[Replica]
    #: By id. It may hold others too.
    workers: Mapping[str, Worker]
    has_controller: bool = True

    def worker_of(self, replica: Replica) -> Worker | None:
        return self.workers.get(replica.worker_id or "")

    def status_of(self, replica: Replica) -> ReplicaStatus:
        worker = self.worker_of(replica)
        if replica.state == "ended":
            return "failed" if replica.has_failed else "stopped"
        if not replica.is_live:
            return "failed" if replica.is_dead else "draining" if worker else "stopping"
        if worker is None or worker.status == "pending":
            return "blocked" if replica.is_blocked else "starting"
        return worker.status

    def note_of(self, replica: Replica) -> str | None:
        worker = self.worker_of(replica)
        return replica.note or (worker.last_error or worker.drain_reason if worker else None)

    def is_ready(self, replica: Replica) -> bool:
        return self.status_of(replica) == "ready"

    def is_drained_by_hand(self, replica: Replica) -> bool:
        """It keeps its place, so that an operator can look at it, and is not replaced."""
        return replica.is_live and self.status_of(replica) in ("draining", "drained")

    def of(self, role: Role | None = None, template: int | None = None) -> list[Replica]:
        return [one for one in self.replicas if role in (None, one.role) and template in (None, one.template)]

    def count_ready(self, role: Role | None = None, template: int | None = None) -> int:
        return sum(map(self.is_ready, self.of(role, template)))

    @property
    def old(self) -> list[Replica]:
        return [one for one in self.replicas if one.template != self.deployment.target.template]

    @property
    def canary_roles(self) -> list[Role]:
        return [role for role, one in self.deployment.target.spec.by_role.items() if most_replicas(one.replicas)]

    @property
    def has_all_replicas(self) -> bool:
        """Whether the target revision has as many as are wanted, none of them still starting."""
        template = self.deployment.target.template
        return not self.deployment.has_canary and all(
            sum(self.is_ready(one) or self.is_drained_by_hand(one) for one in self.of(role, template)) >= wanted
            for role, wanted in self.deployment.wanted.items()
        )

    @property
    def is_settled(self) -> bool:
        return self.has_all_replicas and len(self.replicas) == sum(self.deployment.wanted.values())

    def obstacle(self, template: int) -> str | None:
        """Why replicas of that template will not start by waiting a little."""
        roles = self._roles_to_start
        # One that is on its way out may hold the GPUs or the port.
        if all(one.is_live for one in self.replicas):
            for replica in (one for one in self.of(template=template) if one.role in roles):
                if replica.is_blocked:
                    return f"{replica.name} cannot start: {replica.note}"
        failures = (one for one in self.deployment.failures if one.template == template and one.is_crash_loop)
        return next((f"replicas keep failing to start. {one.reason}" for one in failures if one.role in roles), None)

    @property
    def _roles_to_start(self) -> set[Role]:
        """A role that was scaled to 0 has nothing in its way, whatever failed before."""
        revisions = self.deployment.target, self.deployment.in_force
        return {role for one in revisions for role, spec in one.spec.by_role.items() if most_replicas(spec.replicas)}

    @property
    def status(self) -> Status:
        deployment = self.deployment
        if deployment.is_removing:
            return "removing"
        if deployment.phase:
            return "rolling_out"
        if not self.is_settled:
            return "failing" if self.obstacle(deployment.target.template) else "scaling"
        if self._stopped_role:
            return "stopped"
        return "ready" if self.replicas else "idle" if self._scales_from_zero else "stopped"

    @property
    def reason(self) -> str | None:
        """What an operator should know. None if it is as declared."""
        reasons = dict.fromkeys(filter(None, self._reasons()))
        # One that quotes a log ends with its last line.
        return ("\n" if any("\n" in one for one in reasons) else ". ").join(reasons) or None

    @property
    def progress(self) -> str:
        deployment = self.deployment
        template = deployment.target.template
        wanted = len(self.canary_roles) if deployment.has_canary else sum(deployment.wanted.values())
        words = f"{min(self.count_ready(template=template), wanted)} of {wanted} replica(s) ready"
        if deployment.phase == "canary":
            words = f"revision {deployment.target.number} is being watched as a canary"
        if not deployment.has_canary and (left := sum(not one.is_live or one in self.old for one in self.replicas)):
            words = f"{words}, {left} to stop" if wanted else f"{left} replica(s) to stop"
        if not self.has_controller:
            return f"{words}; {_NO_CONTROLLER[deployment.driver]}"
        waiting = (one for one in self.replicas if not self.is_ready(one) and self.note_of(one))
        example = deployment.driver_error or next((f"{one.name}: {self.note_of(one)}" for one in waiting), None)
        return f"{words}; {example}" if example else words

    @property
    def routing(self) -> DeploymentRouting:
        deployment, in_force = self.deployment, self.deployment.in_force
        canary = deployment.target.spec.rollout.canary
        shares = DeploymentRouting(
            deployment.promoted,
            deployment.target.template if deployment.has_canary else None,
            canary.percent if deployment.phase == "canary" else 0.0,
        )
        if deployment.driver == "up":  # it adds no name, and holds no request
            return shares
        absence = self._absence()
        can_serve = absence is None and (self._scales_from_zero or any(deployment.wanted.values()))
        if absence is None and not any(deployment.wanted.values()):
            absence = "is idle, and its next request starts a replica" if can_serve else "has 0 replicas"
        return replace(
            shares,
            models=in_force.expected_models,
            route=self._route(),
            holds_requests=can_serve,
            scales_from_zero=can_serve and self._scales_from_zero,
            absence=absence and f"the deployment {deployment.name} {absence}",
        )

    @property
    def _scales_from_zero(self) -> bool:
        counts = [one.replicas for role, one in self.deployment.in_force.spec.by_role.items() if role != "encode"]
        can_be_zero = any(isinstance(one, Autoscaling) and not one.min for one in counts)
        return can_be_zero and all(map(most_replicas, counts))

    @property
    def _stopped_role(self) -> Role | None:
        """Prefill or decode, if it was scaled to 0. The other cannot answer alone."""
        roles = self.deployment.in_force.spec.by_role
        pair = (role for role in roles if role in ("prefill", "decode"))
        return next((role for role in pair if not most_replicas(roles[role].replicas)), None)

    def _absence(self) -> str | None:
        deployment = self.deployment
        if deployment.is_removing:
            return "is being removed"
        for role, one in deployment.in_force.spec.by_role.items():
            live = [replica for replica in self.of(role) if replica.is_live]
            if role == "encode" or self.count_ready(role):
                continue
            if not most_replicas(one.replicas):
                return "has 0 replicas" if role == "regular" else f"has 0 {role} replicas"
            if live and all(map(self.is_drained_by_hand, live)):
                return "has only replicas that were drained"
            # Callers of a model may not see its logs, so this does not quote them.
            if deployment.driver_error or self.obstacle(deployment.in_force.template):
                return "cannot start a replica; its `reason` says why"
        return None

    def _route(self) -> Route | None:
        """While replicas serve different models, the deployment's name is split between them."""
        deployment, split = self.deployment, dict[str, int | float]()
        for replica in self.replicas:
            worker, answers = self.worker_of(replica), replica.role in ("regular", "decode")
            if worker and answers and self.is_ready(replica) and replica.template in deployment.promoted:
                split[worker.model_ids[0]] = split.get(worker.model_ids[0], 0) + 1
        if deployment.phase == "canary" and split and (new := deployment.target.models[:1]) and new[0] not in split:
            percent, total = deployment.target.spec.rollout.canary.percent, sum(split.values())
            # A side with no weight would not stand in for a canary that fails.
            split = {model: max(100 - percent, 1e-6) * count / total for model, count in split.items()}
            split[new[0]] = percent
        return Route(split) if split and [*split] != [*deployment.in_force.expected_models[:1]] else None

    def _reasons(self) -> Iterator[str | None]:
        deployment = self.deployment
        yield None if self.has_controller else _NO_CONTROLLER[deployment.driver]
        yield deployment.driver_error
        yield deployment.rollback_reason
        if obstacle := self.obstacle(deployment.target.template) or self.obstacle(deployment.in_force.template):
            yield obstacle
        elif not self.has_all_replicas:
            yield next((one.reason for one in deployment.failures if deployment.revision_of(one.template)), None)
            if self.has_controller and not deployment.driver_error and deployment.phase != "canary":
                yield self.progress
        elif self.replicas and (role := self._stopped_role):
            yield f"it has 0 {role} replicas, so the others cannot answer"
        elif drained := [one.name for one in self.replicas if self.is_drained_by_hand(one)]:
            yield f"{', '.join(drained[:3])} was drained by hand. Resume or remove its worker"
