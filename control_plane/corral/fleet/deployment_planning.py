"""What applying a desired fleet would change in the deployments, and starting that."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

from msgspec.structs import replace

from corral.domain.decoding import InvalidValue
from corral.domain.deployment_rights import DeploymentRights
from corral.domain.deployment_specs import MAX_DEPLOYMENTS, DeploymentSpec, as_document
from corral.domain.deployments import Deployment, DeploymentRouting
from corral.domain.errors import InvalidRequest
from corral.domain.jobs import Job
from corral.fleet import deployment_commands
from corral.fleetfile.diff import DeclarationChange, FieldChange, changed_fields
from corral.fleetfile.format import DesiredFleet, Locate
from corral.fleetfile.ownership import Options, setting_name
from corral.fleetfile.problems import Place, Problem
from corral.store import deployments, job_items, jobs
from corral.store.database import Transaction

#: The work list of the deployments that an apply removes, once all else serves.
PRUNED = "pruned_deployments"


@dataclass
class DeploymentPlan:
    changes: list[DeclarationChange] = field(default_factory=list)
    #: Those that only pruning would remove.
    unlisted: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    problems: list[Problem] = field(default_factory=list)


def plan(tx: Transaction, desired: DesiredFleet, options: Options, own: DeploymentRights) -> DeploymentPlan:
    result, stored, allowed = DeploymentPlan(), deployments.every(tx), deployment_commands.rights(tx, own)
    models = {name: one for name, one in deployments.routings(tx).items() if name not in desired.deployments}
    for name, (spec, locate) in desired.deployments.items():
        models[name] = DeploymentRouting(models=(spec.model,) if spec.model else ())
        try:
            if change := _change(name, spec, stored.get(name), options, allowed):
                result.changes.append(change)
            elif reason := deployments.state_of(tx, stored[name]).reason:
                result.warnings.append(f"The deployment {name}: {' '.join(reason.splitlines())}")
            if shared := sharing_warning(models, name, spec):
                result.warnings.append(shared)
        except InvalidRequest as error:
            result.problems.append(_problem(error, locate))
    for name, one in stored.items():
        is_unlisted = name not in desired.deployments and not one.is_removing
        if is_unlisted and options.prunes(setting_name("deployment", name), one.source, result.unlisted):
            result.changes.append(DeclarationChange(name, "remove", {}))
    if len(stored.keys() | desired.deployments.keys()) > MAX_DEPLOYMENTS:
        result.problems.append(Problem(Place(None), f"a fleet may have at most {MAX_DEPLOYMENTS} deployments"))
    result.warnings += _misplaced_settings(desired)
    return result


def sharing_warning(others: Mapping[str, DeploymentRouting], name: str, spec: DeploymentSpec) -> str | None:
    if twin := next((other for other in others if other != name and spec.model in others[other].models), None):
        return f"{name} and {twin} both serve {spec.model}, so either one's replicas answer requests for either name"
    return None


def start(tx: Transaction, changes: list[DeclarationChange], desired: DesiredFleet, apply: Job) -> None:
    source, actor = apply.params["source"], apply.params["actor"]
    for change in (one for one in changes if one.action != "remove"):
        spec, stored = desired.deployments[change.id][0], deployments.get(tx, change.id)
        if stored and "owner" in change.fields:
            deployments.save(tx, stored := replace(stored, source=source))
        if stored is None or stored.target.spec != spec or stored.is_removing:
            # One that came by REST keeps its source until it is adopted, as a worker does.
            rollout = deployment_commands.declare(tx, change.id, spec, stored.source if stored else source, actor)
            jobs.adopt(tx, apply.id, rollout.id)
    job_items.put(tx, apply.id, PRUNED, [one.id for one in changes if one.action == "remove"])


def _change(
    name: str, spec: DeploymentSpec, stored: Deployment | None, options: Options, allowed: DeploymentRights
) -> DeclarationChange | None:
    fields = changed_fields(as_document(stored.target.spec) if stored else {}, as_document(spec))
    if stored and stored.is_removing:
        fields["removal"] = FieldChange("under way", "called off")
    # An export must be valid input, so one that is not changed needs no right.
    if fields and (error := deployment_commands.problem(spec, stored, allowed)):
        raise error
    if stored:
        fields |= options.claim(f"the deployment {name}", stored.source, is_changed=bool(fields))
    return DeclarationChange(name, "change" if stored else "add", fields) if fields else None


def _problem(error: InvalidRequest, locate: Locate) -> Problem:
    return Problem(locate(error.param), error.problem if isinstance(error, InvalidValue) else error.message)


def _misplaced_settings(desired: DesiredFleet) -> Iterator[str]:
    for name in desired.models.keys() & desired.deployments.keys():
        spec = desired.deployments[name][0]
        if spec.model not in (None, name) and not any(word.endswith(name) for word in spec.args):
            yield f"models.{name} does not apply to the deployment {name}. Its model's name is {spec.model}"
