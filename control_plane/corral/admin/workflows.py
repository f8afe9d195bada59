"""/workflows"""

import os

from litestar import Router, delete, get, put
from litestar.di import NamedDependency
from litestar.params import FromPath
from msgspec import Struct

from corral.admin.inputs import AnyRequest, actor, body_as, takes
from corral.domain import sources
from corral.domain.declarations import DeclaredWorkflow, check_slug
from corral.domain.decoding import suggestion
from corral.domain.errors import NotFound
from corral.domain.jobs import Definition, Step
from corral.fleet import declaring
from corral.fleet.declaring import Environment
from corral.fleet.service import Fleet
from corral.store import declarations
from corral.store.declarations import StoredWorkflow
from corral.workflows.building import build, declared_step, timeout_of
from corral.workflows.definitions import REGISTER, RESUME, WORKFLOWS
from corral.workflows.steps import CATALOG


class StepDefinition(Struct):
    name: str
    kind: str
    description: str
    after: list[str]
    retries: int
    timeout_secs: float
    on_failure: str


class WorkflowDefinition(Struct):
    name: str
    description: str
    steps: list[StepDefinition]
    on_failure: list[StepDefinition]
    builtin: bool
    #: What an operator wrote, and where: `file` or `api`.
    declared: DeclaredWorkflow | None
    source: str | None
    owner: str | None


class WorkflowList(Struct):
    workflows: list[WorkflowDefinition]


@get("/", operation_id="list_workflows")
async def list_workflows(fleet: NamedDependency[Fleet]) -> WorkflowList:
    """The definitions that new jobs run: built in, with any added steps, and declared."""
    stored = await fleet.database.read(declarations.all_workflows)
    return WorkflowList([workflow_view(name, stored) for name in {**WORKFLOWS, **stored}])


@get("/{name:str}", operation_id="get_workflow")
async def get_workflow(fleet: NamedDependency[Fleet], name: FromPath[str]) -> WorkflowDefinition:
    """One workflow."""
    return workflow_view(name, await fleet.database.read(declarations.all_workflows))


@put("/{name:str}", operation_id="declare_workflow", operation_class=takes(DeclaredWorkflow))
async def declare_workflow(
    fleet: NamedDependency[Fleet], request: AnyRequest, name: FromPath[str]
) -> WorkflowDefinition:
    """Declare a workflow or, under a built-in one's name, the steps to add to it. Running jobs are not changed."""
    declared = await body_as(request, DeclaredWorkflow)
    await fleet.run(declaring.put_workflow, check_slug(name), declared, environment_of(fleet), actor(request))
    return workflow_view(name, await fleet.database.read(declarations.all_workflows))


@delete("/{name:str}", operation_id="remove_workflow")
async def remove_workflow(fleet: NamedDependency[Fleet], request: AnyRequest, name: FromPath[str]) -> None:
    """Remove a declared workflow, or the steps that were added to a built-in one. Running jobs go on."""
    await fleet.run(declaring.put_workflow, name, None, environment_of(fleet), actor(request))


def environment_of(fleet: Fleet) -> Environment:
    return Environment(os.environ, fleet.hooks_dir)


def definition_of(name: str, stored: dict[str, StoredWorkflow]) -> Definition:
    if name not in WORKFLOWS and name not in stored:
        message = f"No workflow is named {name[:100]!r}. {suggestion(name, [*WORKFLOWS, *stored])}"
        raise NotFound(message, code="workflow_not_found")
    names = [REGISTER.name, name] if name == RESUME.name else [name]
    return build(name, *(stored[one].declared for one in names if one in stored))


def workflow_view(name: str, stored: dict[str, StoredWorkflow]) -> WorkflowDefinition:
    definition, own = definition_of(name, stored), stored.get(name)
    return WorkflowDefinition(
        name=name,
        description=definition.description,
        steps=list(map(_step_view, definition.steps)),
        on_failure=list(map(_step_view, definition.on_failure)),
        builtin=name in WORKFLOWS,
        declared=own.declared if own else None,
        source=sources.kind_of(own.source) if own else None,
        owner=sources.owner_of(own.source) if own else None,
    )


def _step_view(step: Step) -> StepDefinition:
    text, own = CATALOG.step_kinds[step.kind].__doc__ or "", declared_step(step)
    if own and any(options and options.force for options in (own.drain, own.remove)):
        text += " Its remaining requests are cut."
    timeout = (timeout_of(own) if own else 0) or step.timeout_secs
    return StepDefinition(step.name, step.kind, text, list(step.after), step.retries, timeout, step.on_failure)


routes = Router(
    "/workflows", tags=["workflows"], route_handlers=[list_workflows, get_workflow, declare_workflow, remove_workflow]
)
