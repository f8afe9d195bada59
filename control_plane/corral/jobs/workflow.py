"""What a workflow is made of, and what its steps are given and return."""

from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass
from graphlib import CycleError, TopologicalSorter
from typing import Any, Generic, TypeVar

import msgspec

from corral.domain.jobs import Definition, Job, Step, StepRecord
from corral.store.database import Transaction

Services = TypeVar("Services")
S = TypeVar("S")
T = TypeVar("T")


@dataclass(frozen=True)
class Done:
    output: Any = None


@dataclass(frozen=True)
class Skip:
    """The step does not apply."""


@dataclass(frozen=True)
class Wait:
    """Run the step again later. Until then the job holds no slot."""

    secs: float
    note: str
    code: str | None = None


@dataclass(frozen=True)
class Fail:
    """A failure that a retry would not fix, unless `can_retry` says so. An exception is always retried."""

    reason: str
    code: str = "step_failed"
    can_retry: bool = False


Outcome = Done | Skip | Wait | Fail
#: The part of a step that touches SQL. It commits together with the step's checkpoint, or not at all.
Effect = Callable[[Transaction], Outcome]


@dataclass(frozen=True)
class Context(Generic[Services, S]):
    job: Job
    step: Step
    #: As it was when the job was claimed. None for a job that has no subject, or has outlived it.
    subject: S
    services: Services

    @property
    def record(self) -> StepRecord:
        return self.job.steps[self.step.name]

    def params(self, shape: type[T]) -> T:
        return msgspec.convert(self.step.params, shape)

    def output(self, step: str, shape: type[T]) -> T:
        return msgspec.convert(self.job.steps[step].output, shape)


#: The code of a step kind. It may run more than once; its effect commits once.
Action = Callable[[Context[Services, Any]], Awaitable[Outcome | Effect]]


@dataclass(frozen=True)
class Workflow:
    name: str
    description: str
    steps: tuple[Step, ...]
    #: The first runs in the transaction that fails or cancels a job, and the second in the one that retries it.
    on_abandon: Callable[[Transaction, Job], None] = lambda tx, job: None
    on_retry: Callable[[Transaction, Job], None] = lambda tx, job: None
    #: The reason that a stopped job can never be retried, if there is one.
    why_outdated: Callable[[Transaction, Job], str | None] = lambda tx, job: None
    on_failure: tuple[Step, ...] = ()

    @property
    def definition(self) -> Definition:
        return Definition(self.description, self.steps, self.on_failure)

    def __post_init__(self) -> None:
        graph = {step.name: step.after for step in self.steps}
        if len(graph) < len(self.steps):
            raise ValueError(f"Workflow {self.name} has two steps of one name")
        if unknown := {name for step in self.steps for name in step.after} - graph.keys():
            raise ValueError(f"Workflow {self.name} has no step {min(unknown)}")
        try:
            TopologicalSorter(graph).prepare()
        except CycleError as error:
            raise ValueError(f"Workflow {self.name} has a cycle: {' > '.join(error.args[1])}") from None


#: For a job whose workflow the code does not know. It runs from its stored definition.
NO_HOOKS = Workflow("", "", ())


@dataclass(frozen=True)
class Catalog(Generic[Services]):
    """The code behind the names that stored jobs refer to."""

    workflows: Mapping[str, Workflow]
    step_kinds: Mapping[str, Action[Services]]
    #: By subject kind: loads a subject by its id, or gives None if it is gone.
    subject_kinds: Mapping[str, Callable[[Transaction, str], Any]]
