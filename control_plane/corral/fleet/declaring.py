"""Declaring workflows and notifications, by a fleet file or by REST: checking the change, and storing it."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import msgspec
from msgspec import UNSET

from corral.domain import sources
from corral.domain.declarations import (
    MAX_NOTIFICATIONS,
    MAX_WORKFLOWS,
    DeclaredWorkflow,
    Notification,
    Webhook,
    url_problem,
    with_params_as_text,
)
from corral.domain.decoding import InvalidValue
from corral.domain.errors import InvalidRequest, NotFound
from corral.domain.events import EventKind
from corral.domain.specs import API_SOURCE
from corral.fleetfile.diff import HIDDEN, DeclarationChange, FieldChange, changed_fields
from corral.fleetfile.format import DesiredFleet
from corral.fleetfile.ownership import Options, setting_name
from corral.fleetfile.problems import Place, Problem
from corral.hooks.programs import BadProgram, HooksDir
from corral.store import declarations, events
from corral.store.database import Transaction
from corral.store.declarations import Receiver, StoredWorkflow
from corral.workflows import building

_MAX_VALUE_LENGTH = 4096


@dataclass(frozen=True)
class Environment:
    """What a declaration may refer to."""

    #: None to read none of them.
    variables: Mapping[str, str] | None
    hooks_dir: HooksDir


@dataclass
class DeclarationPlan:
    """A change of the declarations. None removes one."""

    workflows: dict[str, DeclaredWorkflow | None] = field(default_factory=dict)
    notifications: dict[str, Notification | None] = field(default_factory=dict)
    #: The variables whose values are new.
    secrets: dict[str, str] = field(default_factory=dict)
    workflow_changes: list[DeclarationChange] = field(default_factory=list)
    notification_changes: list[DeclarationChange] = field(default_factory=list)
    #: Those that only pruning would remove.
    unlisted: list[str] = field(default_factory=list)
    problems: list[Problem] = field(default_factory=list)


def plan(tx: Transaction, desired: DesiredFleet, options: Options, hooks_dir: HooksDir) -> DeclarationPlan:
    planner = _Planner(tx, Environment(options.variables, hooks_dir), options)
    result = planner.result
    for name, (workflow, locate) in desired.workflows.items():
        result.problems += _located(planner.set_workflow(name, workflow), locate)
    for name, (notification, locate) in (desired.notifications or {}).items():
        result.problems += _located(planner.set_notification(name, notification), locate)
    for name, stored in planner.workflows.items():
        is_listed = name in desired.workflows
        if not is_listed and options.prunes(setting_name("workflow", name), stored.source, result.unlisted):
            planner.set_workflow(name, None)
    # A list is replaced as a whole, or an edit of an entry's URL would leave the old receiver in place.
    replacing = replace(options, prune=options.prune or desired.notifications is not None)
    for name, receiver in planner.receivers.items():
        is_listed = name in (desired.notifications or {})
        if not is_listed and replacing.prunes(setting_name("notification", name), receiver.source, result.unlisted):
            planner.set_notification(name, None)
    result.problems += [Problem(Place(None), problem.problem) for problem in planner.count_problems()]
    return result


def store(tx: Transaction, planned: DeclarationPlan, source: str, actor: str) -> None:
    if not (planned.workflows or planned.notifications):
        return
    for name, value in planned.secrets.items():
        declarations.put_secret(tx, name, value)
    for name, workflow in planned.workflows.items():
        declarations.put_workflow(tx, name, workflow, source)
        _record(tx, "workflow.configured" if workflow else "workflow.removed", name, actor)
    for name, notification in planned.notifications.items():
        _record(tx, "notification.configured" if notification else "notification.removed", name, actor)
        declarations.put_notification(tx, name, notification, source)
    hooks = [hook for one in declarations.all_workflows(tx).values() for _, hook in one.declared.webhooks()]
    hooks += [one.declared for one in declarations.receivers(tx).values()]
    declarations.drop_secrets(tx, {name for hook in hooks for name in hook.variables.values()})


def put_workflow(
    tx: Transaction, name: str, workflow: DeclaredWorkflow | None, environment: Environment, actor: str
) -> None:
    planner = _Planner(tx, environment)
    if workflow is None and name not in planner.workflows:
        raise NotFound(f"No workflow named {name!r} is declared", code="workflow_not_found")
    _store_valid(tx, planner, planner.set_workflow(name, workflow), planner.workflows.get(name), actor)


def put_notification(
    tx: Transaction, name: str, wanted: Notification | None, environment: Environment, actor: str
) -> None:
    planner = _Planner(tx, environment)
    if wanted is None and name not in planner.receivers:
        raise NotFound(f"No notification is named {name!r}", code="notification_not_found")
    if wanted and wanted.name not in (None, name):
        raise InvalidRequest(f"The body's name is {wanted.name!r}, and the path's is {name!r}", param="name")
    named = msgspec.structs.replace(wanted, name=name) if wanted else None
    _store_valid(tx, planner, planner.set_notification(name, named), planner.receivers.get(name), actor)


class _Planner:
    def __init__(self, tx: Transaction, environment: Environment, options: Options | None = None) -> None:
        self.result, self._options = DeclarationPlan(), options or Options(API_SOURCE, environment.variables)
        self.workflows, self.receivers = declarations.all_workflows(tx), declarations.receivers(tx)
        self._secrets, self._environment = declarations.all_secrets(tx), environment

    def set_workflow(self, name: str, wanted: DeclaredWorkflow | None) -> list[InvalidValue]:
        hooks = list(wanted.webhooks()) if wanted else []
        problems = [*building.problems(name, wanted), *self._missing_programs(wanted)] if wanted else []
        problems += [problem for path, hook in hooks for problem in self._read_variables(f"{path}.", hook)]
        stored = self.workflows.get(name)
        old = _by_step(stored.declared) if stored else None
        change = self._change(name, old, _by_step(wanted), [hook for _, hook in hooks])
        if change := self._claim(name, stored.source, change, problems) if stored else change:
            self.result.workflows[name] = wanted
            self.result.workflow_changes.append(change)
        return problems

    def set_notification(self, name: str, wanted: Notification | None) -> list[InvalidValue]:
        problems = list(self._read_variables("", wanted)) if wanted else []
        stored = self.receivers.get(name)
        change = self._change(name, stored and stored.declared, wanted, [wanted] if wanted else [])
        if change := self._claim(name, stored.source, change, problems) if stored else change:
            self.result.notifications[name] = wanted
            self.result.notification_changes.append(change)
        return problems

    def count_problems(self) -> Iterator[InvalidValue]:
        counted: list[tuple[str, dict[str, object], int]] = [
            ("workflows", {**self.workflows, **self.result.workflows}, MAX_WORKFLOWS),
            ("notifications", {**self.receivers, **self.result.notifications}, MAX_NOTIFICATIONS),
        ]
        for kind, after, limit in counted:
            if sum(one is not None for one in after.values()) > limit:
                yield InvalidValue("", f"a fleet may have at most {limit} {kind}")

    def _change(self, name: str, old: Any, new: Any, hooks: list[Webhook]) -> DeclarationChange | None:
        fields = changed_fields(old or {}, new or {})
        for variable in {variable for hook in hooks for variable in hook.variables.values()}:
            if variable in self.result.secrets and (old is not None or variable in self._secrets):
                fields[f"${variable}"] = FieldChange(HIDDEN if variable in self._secrets else None, HIDDEN)
        if old is None or new is None:
            return DeclarationChange(name, "add", fields) if old is None else DeclarationChange(name, "remove", {})
        return DeclarationChange(name, "change", fields) if fields else None

    def _claim(
        self, name: str, source: str, change: DeclarationChange | None, problems: list[InvalidValue]
    ) -> DeclarationChange | None:
        try:
            if new_owner := self._options.claim(name, source, is_changed=change is not None):
                return DeclarationChange(name, "change", (change.fields if change else {}) | new_owner)
        except InvalidRequest as error:
            problems.append(InvalidValue("", error.message))
        return change

    def _missing_programs(self, workflow: DeclaredWorkflow) -> Iterator[InvalidValue]:
        for path, step in workflow.all_steps():
            if step.exec is not UNSET:
                try:
                    self._environment.hooks_dir.find(step.exec.program)
                except BadProgram as error:
                    yield InvalidValue(f"{path}.exec.program", error.message)

    def _read_variables(self, prefix: str, hook: Webhook) -> Iterator[InvalidValue]:
        """A variable that is not set keeps its stored value."""
        variables = self._environment.variables
        for key, name in hook.variables.items():
            value = (variables or {}).get(name, "").strip() or self._secrets.get(name)
            if name.startswith("CORRAL_"):
                yield InvalidValue(prefix + key, f"{name} may be one of Corral's own secrets; use another prefix")
            elif variables is None:
                continue
            elif not value:
                yield InvalidValue(prefix + key, f"the environment variable {name} is not set")
            elif len(value) > _MAX_VALUE_LENGTH or not value.isprintable():
                yield InvalidValue(prefix + key, f"{name} must be one line of at most {_MAX_VALUE_LENGTH} characters")
            elif key == "url_env" and (problem := url_problem(value)):
                yield InvalidValue(prefix + key, f"{problem} in {name}")
            elif value != self._secrets.get(name) and (rival := self._rival_using(name)):
                problem = f"{sources.whose(rival)} has stored another value of {name}. Use another name"
                yield InvalidValue(prefix + key, f"{problem}, or change it for both with --adopt")
            elif value != self._secrets.get(name):
                self.result.secrets[name] = value

    def _rival_using(self, variable: str) -> str | None:
        """A variable has one stored value, whoever names it."""
        hooks = [(one.source, hook) for one in self.workflows.values() for _, hook in one.declared.webhooks()]
        hooks += [(one.source, one.declared) for one in self.receivers.values()]
        users = (source for source, hook in hooks if variable in hook.variables.values())
        return next(filter(self._options.rivals, users), None)


def _by_step(workflow: DeclaredWorkflow | None) -> dict[str, Any] | None:
    """In a form whose difference names the step that has changed."""
    if workflow is None:
        return None
    document: dict[str, Any] = with_params_as_text(msgspec.to_builtins(workflow), null="(null)")
    for section in ("steps", "on_failure"):
        if steps := {step.pop("name"): step for step in document.pop(section, ())}:
            document |= {section: list(steps)} | {f"step {name}": step for name, step in steps.items()}
    return document


def _located(problems: list[InvalidValue], locate: Callable[[str | None], Place]) -> list[Problem]:
    return [Problem(locate(problem.param), problem.problem) for problem in problems]


def _store_valid(
    tx: Transaction,
    planner: _Planner,
    problems: list[InvalidValue],
    stored: StoredWorkflow | Receiver | None,
    actor: str,
) -> None:
    for problem in (*problems, *planner.count_problems()):
        raise problem
    store(tx, planner.result, sources.after_edit(stored.source if stored else API_SOURCE), actor)


def _record(tx: Transaction, kind: EventKind, name: str, actor: str) -> None:
    noun, _, verb = kind.partition(".")
    events.record(tx, kind, f"The {noun} {name} was {verb}", actor=actor)
