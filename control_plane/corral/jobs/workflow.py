"""A workflow is data: named steps with dependencies, retries, a timeout and a failure action."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from functools import wraps
from graphlib import CycleError, TopologicalSorter
from typing import Any, Generic, Literal, TypeVar

import msgspec

from corral.domain.jobs import Job
from corral.domain.workers import Worker
from corral.store.database import Transaction

Services = TypeVar("Services")
T = TypeVar("T")


@dataclass(frozen=True)
class Done:
    output: Any = None


@dataclass(frozen=True)
class Wait:
    """Run the step again later. Until then the job holds no slot."""

    secs: float
    note: str


@dataclass(frozen=True)
class Fail:
    """A failure that trying again would not mend. An exception, by contrast, is retried."""

    reason: str


Outcome = Done | Wait | Fail
#: The part of a step that touches SQL. It commits together with the step's checkpoint, or not at all.
Effect = Callable[[Transaction], Outcome]


@dataclass(frozen=True)
class Context(Generic[Services]):
    job: Job
    #: The job's worker as it was when the job was claimed. A command that outdates it also cancels the job.
    subject: Worker | None
    services: Services
    #: The database's, when the job was claimed.
    incarnation: str = ""

    @property
    def worker(self) -> Worker:
        assert self.subject, "this step is for jobs that have a worker"
        return self.subject

    def output(self, step: str, shape: type[T]) -> T:
        return msgspec.convert(self.job.steps[step].output, shape)


Action = Callable[[Context[Services]], Awaitable[Outcome | Effect]]


@dataclass(frozen=True)
class Step(Generic[Services]):
    """The action may run more than once; its effect commits once. Its name keys the checkpoint."""

    action: Action[Services]
    after: tuple[str, ...] = ()
    when: Callable[[Job], bool] = lambda job: True
    retries: int = 0
    retry_delay_secs: float = 1.0
    timeout_secs: float = 10.0
    on_failure: Literal["fail", "continue"] = "fail"

    @property
    def name(self) -> str:
        return self.action.__name__


@dataclass(frozen=True)
class Workflow(Generic[Services]):
    name: str
    description: str
    steps: tuple[Step[Services], ...]
    #: Runs in the transaction that fails or cancels a job, and in the one that retries it.
    on_abandon: Callable[[Transaction, Job], None] = lambda tx, job: None
    on_retry: Callable[[Transaction, Job], None] = lambda tx, job: None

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


def in_transaction(work: Callable[[Transaction, Context[Services]], Outcome]) -> Action[Services]:
    """Make an action of a function that only touches SQL."""

    @wraps(work)
    async def action(context: Context[Services]) -> Effect:
        return lambda tx: work(tx, context)

    return action
