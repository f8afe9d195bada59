"""What every declared step shares: its condition, its params, and the worker as it is now."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass, replace
from functools import wraps
from typing import Any

from corral.domain.declarations import DeclaredStep, Params
from corral.domain.jobs import Job, StepRecord
from corral.domain.worker_summary import WorkerSummary
from corral.domain.workers import Worker
from corral.fleet import runs
from corral.fleet.commands import LAST_SEEN
from corral.fleet.maintenance import explain_drain
from corral.jobs.workflow import Action, Context, Effect, Fail, Outcome, Skip, Wait
from corral.store import job_items, workers
from corral.store.database import Transaction
from corral.workflows.building import declared_step
from corral.workflows.steps.base import STEP_KINDS, Services
from corral.workflows.steps.probing import as_probed

REMOVED = Fail("the worker has been removed", "subject_removed")


@dataclass(frozen=True)
class Declared:
    """One attempt at a declared step."""

    step: DeclaredStep
    job: Job
    services: Services
    params: Params
    #: None once it has been removed.
    worker: Worker | None
    summary: WorkerSummary

    @property
    def record(self) -> StepRecord:
        return self.job.steps[self.step.name]

    @property
    def try_id(self) -> str:
        """It stays the same while the step waits, and changes when the step or its job is retried."""
        return f"{self.record.started_at} {self.record.failures}"

    def elapsed(self, tx: Transaction) -> float:
        return tx.now - (self.record.started_at or tx.now)

    def wait(self, tx: Transaction, secs: float, note: str, code: str | None = None) -> Outcome:
        """Or fail, once the step's `timeout_secs` has passed."""
        if (timeout := self.step.timeout_secs) is None:
            return Wait(secs, note, code)
        left = timeout - self.elapsed(tx)
        return Wait(min(secs, left), note, code) if left > 0 else Fail(f"after {timeout:g} s, {note}", "step_timeout")


DeclaredAction = Callable[[Declared], Awaitable[Outcome | Effect]]


def declared(kind: str) -> Callable[[DeclaredAction], Action[Services]]:
    def register(work: DeclaredAction) -> Action[Services]:
        @wraps(work)
        async def action(context: Context[Services, Any]) -> Outcome | Effect:
            attempt = await context.services.database.read(_prepare, context)
            if attempt is None:
                return REMOVED
            # A step that has begun goes on, whatever has changed since.
            condition = attempt.step.when if attempt.record.code is None else None
            return Skip() if condition and not condition.holds(attempt.summary, attempt.params) else await work(attempt)

        STEP_KINDS[kind] = action
        return action

    return register


def held_by_another(job: Job, worker: Worker) -> Fail | None:
    if runs.is_held_against(job, worker):
        return Fail(f"the worker is left alone, since {explain_drain(worker)}", "drained_separately")
    return None


def _prepare(tx: Transaction, context: Context[Services, Any]) -> Declared | None:
    job, step = context.job, declared_step(context.step)
    assert step and job.subject
    if worker := workers.get(tx, job.subject.id):
        worker = as_probed(replace(context, subject=worker))
    summaries = [WorkerSummary.of(worker)] if worker else job_items.read(tx, job.id, LAST_SEEN, WorkerSummary)
    params = context.step.params.get("defaults", {}) | job.params.get("params", {}) | step.params
    return Declared(step, job, context.services, params, worker, summaries[0]) if summaries else None
