"""Claiming a job, running its steps and checkpointing each. New, woken and recovered jobs all take this path."""

import asyncio
import logging
import time
from collections.abc import Iterator
from typing import Any, Generic

from corral.domain.errors import CorralError
from corral.domain.jobs import Job, Step
from corral.jobs import transitions
from corral.jobs.workflow import NO_HOOKS, Catalog, Context, Effect, Fail, Outcome, Services, Workflow
from corral.store import jobs
from corral.store.calls import StoreUnavailable
from corral.store.database import Database, Transaction
from corral.telemetry.jobs import JobCounts
from corral.telemetry.metrics import Metric, single

log = logging.getLogger(__name__)


class Runner(Generic[Services]):
    def __init__(self, database: Database, catalog: Catalog[Services], services: Services, holder: str) -> None:
        self._database = database
        self._catalog = catalog
        self._services = services
        self._holder = holder
        self._running: dict[asyncio.Timeout, str] = {}
        self.counts = JobCounts(catalog.workflows)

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
        yield from self.counts.metrics()

    def _claim(self, tx: Transaction, job_id: str) -> tuple[Job, Step | None, Any, str] | None:
        """The job, its next step, its subject, and the database's incarnation."""
        if (job := jobs.claim(tx, job_id, self._holder)) is None:
            return None
        kind, subject = job.subject and job.subject.kind, None
        if not job.definition.steps or (kind and kind not in self._catalog.subject_kinds):
            reason = f"this version of Corral cannot run the workflow {job.workflow!r}"
            transitions.abandon(tx, self._hooks(job), job, "failed", reason, "unknown_workflow")
        elif (
            job.subject
            and (subject := self._catalog.subject_kinds[job.subject.kind](tx, job.subject.id)) is None
            and not job.definition.outlives_subject
        ):
            transitions.abandon(tx, self._hooks(job), job, "cancelled", f"the {kind} was removed", "subject_removed")
        else:
            return job, transitions.resume(tx, self._hooks(job), job), subject, tx.incarnation
        return None

    def _hooks(self, job: Job) -> Workflow:
        return self._catalog.workflows.get(job.workflow, NO_HOOKS)

    async def _run_steps(self, job: Job, step: Step | None, subject: Any, incarnation: str) -> None:
        async with asyncio.timeout(None) as scope:
            self._running[scope] = job.id
            try:
                while step is not None:
                    name, started = step.name, time.monotonic()
                    step = await self._run_step(Context(job, step, subject, self._services), incarnation)
                    self.counts.record_step(job, name, time.monotonic() - started)
                self.counts.record_job(job)
            finally:
                self._running.pop(scope, None)

    async def _run_step(self, context: Context[Services, Any], incarnation: str) -> Step | None:
        job, step = context.job, context.step

        def checkpoint(tx: Transaction, result: Outcome | Effect | CorralError) -> Step | None:
            # After a restore the claim may have been lost, and then the epoch no longer fences this runner.
            if tx.incarnation != incarnation:
                raise jobs.ClaimLost(job.id)
            outcome = result(tx) if callable(result) else result
            return transitions.checkpoint(tx, self._hooks(job), job, step, outcome)

        try:
            async with asyncio.timeout(step.timeout_secs):
                result = await self._catalog.step_kinds.get(step.kind, _unknown_kind)(context)
            return await self._database.write(checkpoint, result)
        except (jobs.ClaimLost, StoreUnavailable):
            raise
        except TimeoutError:
            failure = CorralError(f"no result within {step.timeout_secs:g} s", code="step_timeout")
        except CorralError as error:
            failure = error
        except Exception as error:
            log.exception("Step %s of job %s raised", step.name, job.id)
            failure = CorralError(f"internal error: {error!r}")
        return await self._database.write(checkpoint, failure)


async def _unknown_kind(context: Context[Any, Any]) -> Outcome:
    return Fail(f"this version of Corral has no step kind {context.step.kind!r}", "unknown_step_kind")
