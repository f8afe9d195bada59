"""The one claim path: whatever woke the runner, a job is claimed, run and checkpointed here."""

import asyncio
import logging
import time
from collections.abc import Iterable, Iterator
from typing import Generic

from corral.domain.errors import CorralError
from corral.jobs import transitions
from corral.jobs.workflow import Context, Effect, Outcome, Services, Step, Workflow
from corral.store import events, jobs, workers
from corral.store.calls import StoreUnavailable
from corral.store.database import Database, Transaction
from corral.telemetry.jobs import JobCounts
from corral.telemetry.metrics import Metric, single

log = logging.getLogger(__name__)


class Runner(Generic[Services]):
    def __init__(
        self, database: Database, workflows: Iterable[Workflow[Services]], services: Services, holder: str
    ) -> None:
        self._database = database
        self._workflows = {workflow.name: workflow for workflow in workflows}
        self._services = services
        self._holder = holder
        self._running: dict[asyncio.Timeout, str] = {}
        self._counts = JobCounts(self._workflows)

    async def run(self, job_id: str) -> None:
        """Run the job until it ends or has to wait. Harmless if it is not due, or is taken."""
        try:
            claimed = await self._database.write(self._claim, job_id)
            if claimed is not None:
                await self._run_steps(*claimed)
        except (jobs.ClaimLost, TimeoutError):
            log.debug("Job %s was cancelled or taken over", job_id)
        except StoreUnavailable as error:
            log.warning("Job %s will go on when its lease ends. %s", job_id, error)

    async def renew_leases(self) -> None:
        """Keep the leases of running jobs, and stop work on those that were taken away."""
        running = dict(self._running)
        if not running:
            return
        held = await self._database.write(jobs.renew, self._holder, set(running.values()))
        for scope, job_id in running.items():
            if job_id not in held and scope in self._running:
                del self._running[scope]
                scope.reschedule(0)

    def metrics(self) -> Iterator[Metric]:
        yield single("corral_jobs_running", "Jobs that this runner is running a step of.", len(self._running))
        yield from self._counts.metrics()

    def _claim(self, tx: Transaction, job_id: str) -> tuple[Context[Services], Step[Services] | None] | None:
        job = jobs.claim(tx, job_id, self._holder)
        if job is None:
            return None
        workflow = self._workflows[job.workflow]
        worker = workers.get(tx, job.worker_id) if job.worker_id else None
        if job.worker_id and worker is None:
            transitions.cancel(tx, workflow, job, "the worker was removed", events.SYSTEM)
            return None
        return Context(job, worker, self._services, tx.incarnation), transitions.resume(tx, workflow, job)

    async def _run_steps(self, context: Context[Services], step: Step[Services] | None) -> None:
        async with asyncio.timeout(None) as scope:
            self._running[scope] = context.job.id
            try:
                while step is not None:
                    name, started = step.name, time.monotonic()
                    step = await self._run_step(context, step)
                    self._counts.note_step(context.job, name, time.monotonic() - started)
                self._counts.note_job(context.job)
            finally:
                self._running.pop(scope, None)

    async def _run_step(self, context: Context[Services], step: Step[Services]) -> Step[Services] | None:
        try:
            async with asyncio.timeout(step.timeout_secs):
                result = await step.action(context)
            return await self._database.write(self._checkpoint, context, step, result)
        except (jobs.ClaimLost, StoreUnavailable):
            raise
        except TimeoutError:
            failure: Exception = TimeoutError(f"no result within {step.timeout_secs:g} s")
        except CorralError as error:
            failure = error
        except Exception as error:
            log.exception("Step %s of job %s raised", step.name, context.job.id)
            failure = RuntimeError(f"internal error: {error!r}")
        return await self._database.write(self._checkpoint, context, step, failure)

    def _checkpoint(
        self,
        tx: Transaction,
        context: Context[Services],
        step: Step[Services],
        result: Outcome | Effect | Exception,
    ) -> Step[Services] | None:
        # The claim or a checkpoint may have been lost, and then the epoch no longer fences this runner.
        if tx.incarnation != context.incarnation:
            raise jobs.ClaimLost(context.job.id)
        outcome = result(tx) if callable(result) else result
        return transitions.checkpoint(tx, self._workflows[context.job.workflow], context.job, step, outcome)
