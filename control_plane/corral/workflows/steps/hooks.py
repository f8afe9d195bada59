"""The steps that call an operator's webhook or program."""

import signal
import uuid

import msgspec

from corral.domain.words import quote
from corral.fleet.runs import holding_drain
from corral.hooks import webhooks
from corral.hooks.programs import MAX_OUTPUT_BYTES, BadProgram
from corral.jobs.workflow import Done, Fail, Outcome, Wait
from corral.store import declarations
from corral.workflows.building import timeout_of
from corral.workflows.steps.declared import Declared, declared, held_by_another

_MAX_KEPT, _MAX_IN_ERROR = 2000, 300


@declared("http")
async def call_webhook(attempt: Declared) -> Outcome:
    """POST the job and its worker to a URL."""
    if refusal := _drain_undone(attempt):
        return refusal
    hook, secrets = attempt.step.options, await attempt.services.database.read(declarations.all_secrets)
    timeout = timeout_of(attempt.step)
    response = await webhooks.post(hook, secrets, _payload(attempt), _idempotency_key(attempt), timeout)
    text = quote(response.text, _masked(attempt, secrets), _MAX_KEPT)
    if response.status == 202 and response.retry_after_secs is not None:
        note = f"{hook.shown} is still at work" + (f": {text[:_MAX_IN_ERROR]}" if text else "")
        return Wait(response.retry_after_secs, note, "hook_at_work")
    if 200 <= response.status < 300:
        return Done({"status": response.status, "response": text})
    reason = f"{hook.shown} answered {response.status}" + (f": {text[:_MAX_IN_ERROR]}" if text else "")
    return Fail(reason, "hook_failed", can_retry=response.status >= 500)


@declared("exec")
async def run_program(attempt: Declared) -> Outcome:
    """Run a program from --hooks-dir, with the job and its worker on its stdin."""
    if refusal := _drain_undone(attempt):
        return refusal
    program, secrets = attempt.step.options, await attempt.services.database.read(declarations.all_secrets)
    timeout = timeout_of(attempt.step)
    try:
        ended = await attempt.services.programs.run(program, _payload(attempt), _idempotency_key(attempt), timeout)
    except BadProgram as error:
        return Fail(error.message, error.code)
    output = quote(ended.output, _masked(attempt, secrets), len(ended.output))[-_MAX_KEPT:]
    if ended.status == 0:
        return Done({"exit_code": 0, "output": output})
    if ended.is_too_long:
        return Fail(f"{program.program} was stopped, since it wrote over {MAX_OUTPUT_BYTES >> 20} MiB", "hook_failed")
    if ended.status is None:
        how, code = f"did not end within {timeout:g} s", "step_timeout"
    elif ended.status < 0:
        how, code = f"was ended by a signal ({signal.strsignal(-ended.status)})", "hook_failed"
    else:
        how, code = f"exited with {ended.status}", "hook_failed"
    return Fail(f"{program.program} {how}" + (f": {output[-_MAX_IN_ERROR:]}" if output else ""), code, can_retry=True)


def _drain_undone(attempt: Declared) -> Outcome | None:
    """A hook that follows a drain may stop the engine, so the worker must still be drained, and by this job."""
    job, worker = attempt.job, attempt.worker
    if job.error is not None or worker is None or (drain := holding_drain(job)) is None:
        return None
    if not worker.is_out_of_service:
        return Fail(f"the worker was put back in service after the step {drain.name!r} had drained it", "not_drained")
    if worker.lifecycle == "draining":
        return Wait(1, "the worker is draining again", "not_drained")
    return held_by_another(job, worker)


def _payload(attempt: Declared) -> bytes:
    job = attempt.job
    fields = {"workflow": job.workflow, "step": attempt.step.name, "job_id": job.id}
    error = {"error": job.error} if job.error else {}
    return msgspec.json.encode(fields | {"worker": attempt.summary, "params": attempt.params} | error) + b"\n"


def _idempotency_key(attempt: Declared) -> str:
    """An `on_failure` step gets a new one each time that the job fails, since each failure is news."""
    job = attempt.job
    ends = (job.steps[step.name].finished_at or 0 for step in job.definition.steps)
    return str(uuid.uuid5(uuid.UUID(job.id), f"{attempt.step.name} {max(ends) if job.error else ''}"))


def _masked(attempt: Declared, secrets: dict[str, str]) -> set[str]:
    keys = (worker.api_key or "" for worker in attempt.services.feed.snapshot.workers.values())
    return {*webhooks.secret_parts(secrets), *keys, (attempt.worker and attempt.worker.api_key) or ""}
