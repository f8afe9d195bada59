"""The steps that run a model's checks on a worker."""

from collections.abc import Sequence

from corral.checks import quarantine
from corral.checks.results import Result
from corral.domain.workers import Worker
from corral.jobs.workflow import Done, Effect, Fail, Outcome
from corral.store import models
from corral.store.database import Transaction
from corral.workflows.steps.base import Services, WorkerContext, step
from corral.workflows.steps.declared import REMOVED, Declared, declared
from corral.workflows.steps.probing import as_probed, wait_for_engine


@step
async def verify(context: WorkerContext) -> Outcome | Effect:
    """Run its models' checks, to see that it can generate."""
    worker = as_probed(context)
    results = await run_checks(context.services, worker)
    if refused := next((result.failure for result in results if result.is_key_refused), None):
        advice = "its api_key was refused" if worker.api_key else "it wants an api_key"
        return Fail(f"{advice} ({refused.got})", "api_key_refused")
    if worker.lifecycle == "pending" and (reason := _why_too_early(results)):
        return wait_for_engine(context, reason)
    if failure := first_failure(results):
        return failure

    def effect(tx: Transaction) -> Outcome:
        if any(worker.fails(*result.asked.key) and result.outcome == "passed" for result in results):
            quarantine.clear(tx, context.services.feed.snapshot, worker)
        return Done(summarize(results))

    return effect


@declared("check")
async def check(attempt: Declared) -> Outcome | Effect:
    """Run its models' checks."""
    if (worker := attempt.worker) is None:
        return REMOVED
    if worker.facts is None:
        return Fail("the worker has not been probed yet, so its models are unknown", "not_probed")
    results = await run_checks(attempt.services, worker)
    is_busy = any(result.outcome == "busy" for result in results)
    # A worker that is out of service may just have been restarted.
    if not (reason := _why_too_early(results) if is_busy or worker.lifecycle != "active" else None):
        return first_failure(results) or Done(summarize(results))

    def wait(tx: Transaction) -> Outcome:
        if attempt.elapsed(tx) >= (limit := attempt.services.startup_timeout_secs):
            return Fail(f"not up after {limit:g} s: {reason}", "startup_timeout")
        return attempt.wait(tx, attempt.services.startup_check_interval_secs, reason, "engine_not_ready")

    return wait


async def run_checks(services: Services, worker: Worker) -> list[Result]:
    # An apply stores a model's checks just before it adds the model's workers.
    settings, snapshot = await services.database.read(models.all_settings), services.feed.snapshot
    # A snapshot costs time in proportion to the fleet. Only partners, and declared checks' peers, need the latest.
    has_declared = any(settings[name].checks for name in worker.model_ids if name in settings)
    if settings != snapshot.model_settings or has_declared or worker.spec.worker_type != "regular":
        snapshot = await services.feed.current()
    return await services.checker.run_all(worker, services.checker.policy.checks_of(worker, snapshot))


def first_failure(results: Sequence[Result]) -> Fail | None:
    return next((Fail(one.failure.reason, "check_failed", can_retry=True) for one in results if one.failure), None)


def summarize(results: Sequence[Result]) -> dict[str, list[dict[str, str]]]:
    named = (({"model": one.asked.model, "name": one.asked.check.name}, one) for one in results)
    return {
        "checks": [name | {"outcome": one.outcome} | ({"note": one.note} if one.note else {}) for name, one in named]
    }


def _why_too_early(results: Sequence[Result]) -> str | None:
    """An engine that is starting, or full, has not failed."""
    for result in results:
        if result.outcome == "busy" or result.code in ("refused", "unreachable"):
            return result.failure.reason if result.failure else result.note
    return None
