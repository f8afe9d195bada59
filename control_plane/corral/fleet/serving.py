"""Whether the workers, deployments, models and routes that an apply lists are serving."""

from dataclasses import dataclass, field

from msgspec import Struct

from corral.domain.address import parse_address
from corral.domain.deployment_specs import DeploymentSpec
from corral.domain.outcomes import WorkerOutcome
from corral.domain.routes import Route
from corral.domain.snapshot import Snapshot
from corral.domain.specs import WorkerSpec
from corral.domain.workers import Worker
from corral.fleet import outcomes
from corral.fleet.maintenance import explain_drain
from corral.fleetfile.format import DesiredFleet
from corral.store import deployments, jobs
from corral.store.database import Transaction
from corral.workflows.definitions import REMOVE, UPDATE


class Listed(Struct):
    #: By the identity of their address.
    specs: dict[str, WorkerSpec]
    #: Each alias's model. A model with none may be one that is yet to come.
    aliases: dict[str, str]
    routes: dict[str, Route] = {}
    deployments: dict[str, DeploymentSpec] = {}

    @classmethod
    def of(cls, desired: DesiredFleet) -> "Listed":
        aliases = {alias: name for name, (settings, _) in desired.models.items() for alias in settings.aliases}
        routes = {name: route for name, (route, _) in desired.routes.items()}
        specs = {identity: worker.spec for identity, worker in desired.workers.items()}
        return cls(specs, aliases, routes, {name: spec for name, (spec, _) in desired.deployments.items()})


@dataclass
class Verdict:
    #: The workers that a job is still at work on.
    unsettled: list[Worker] = field(default_factory=list)
    #: The progress of each deployment that is still on its way.
    deploying: list[str] = field(default_factory=list)
    #: Those that do not serve: failed, or skipped because someone has drained them.
    workers: list[WorkerOutcome] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)

    @property
    def is_serving(self) -> bool:
        return not (self.unsettled or self.deploying or self.problems)

    def fail(self, worker_id: str | None, url: str, reason: str) -> None:
        self.workers.append(WorkerOutcome(worker_id, url, "failed", reason))
        self.problems.append(f"{url}: {reason}")


def check(tx: Transaction, snapshot: Snapshot, listed: Listed, source: str) -> Verdict:
    verdict, models = Verdict(), set(listed.aliases.values())
    leaving, updating = (jobs.busy_workers(tx, workflow.name) for workflow in (REMOVE, UPDATE))
    current = {parse_address(worker.spec.url).identity: worker for worker in snapshot.workers.values()}
    verdict.unsettled += (worker for worker in current.values() if worker.id in leaving and worker.source == source)
    for identity, spec in listed.specs.items():
        url = spec.url
        if (worker := current.get(identity)) is None or worker.id in leaving:
            verdict.fail(worker.id if worker else None, url, "it has been removed")
            continue
        models.update(worker.model_ids)
        if worker.desired.spec != spec:
            verdict.fail(worker.id, url, worker.job_error or "it has been changed meanwhile")
        elif worker.is_out_of_service:
            verdict.workers.append(outcomes.skipped(worker, explain_drain(worker)))
        elif worker.lifecycle == "pending" or worker.id in updating:
            verdict.unsettled.append(worker)
        elif worker.status != "ready" or worker.has_failed_model_change:
            verdict.fail(worker.id, url, f"it is {worker.status}: {worker.last_error}")
    for name, deployment_spec in listed.deployments.items():
        _check_deployment(tx, name, deployment_spec, verdict)
    for name in sorted(models):
        model = snapshot.models.get(name)
        if reason := (None if model.is_available else model.unready_reason) if model else "it has no workers":
            verdict.problems.append(f"the model {name} is not served: {reason}")
    for alias, name in listed.aliases.items():
        if snapshot.aliases.get(alias) != name:
            found = snapshot.find_model(alias)
            verdict.problems.append(f"the alias {alias} leads to {found.id if found else 'no model'}, not to {name}")
    for name, route in listed.routes.items():
        if snapshot.routes.get(name) != route:
            verdict.problems.append(f"the route {name} has been changed meanwhile")
        elif not snapshot.find_route(name):
            verdict.problems.append(f"the route {name} is hidden by a model of that name")
        elif reason := snapshot.unready_reason(name):
            verdict.problems.append(f"the route {name} is not served: {reason}")
    return verdict


def _check_deployment(tx: Transaction, name: str, spec: DeploymentSpec, verdict: Verdict) -> None:
    deployment = deployments.get(tx, name)
    if deployment is None or deployment.is_removing:
        verdict.problems.append(f"the deployment {name} has been removed")
        return
    state = deployments.state_of(tx, deployment)
    if deployment.target.spec != spec:
        verdict.problems.append(
            f"the deployment {name}: {deployment.rollback_reason or 'it has been changed meanwhile'}"
        )
    elif state.status == "failing":
        verdict.problems.append(f"the deployment {name}: {state.reason}")
    elif deployment.phase or not state.has_all_replicas:
        verdict.deploying.append(f"{name}: {state.progress}")
