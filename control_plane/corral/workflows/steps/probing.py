"""The steps that take a worker from a URL to serving."""

import asyncio
import dataclasses

from msgspec import Struct
from msgspec.structs import replace

from corral.domain.address import parse_address
from corral.domain.engine_errors import BadResponse, EngineError
from corral.domain.engine_reports import EngineInfo
from corral.domain.policies import POLICY_NAMES
from corral.domain.specs import API_SOURCE, POLICY_LABEL, ModelSettings
from corral.domain.workers import LOST_KEY, Endpoint, Facts, ServedModel, ToolFormatFound, Worker, serve_models
from corral.engines import catalog, detection
from corral.engines.base import Engine
from corral.jobs.workflow import Done, Effect, Fail, Outcome, Wait
from corral.store import models, tokenizers, workers
from corral.store.database import Transaction
from corral.workflows.definitions import REFRESH
from corral.workflows.steps.base import WorkerContext, sql_step, step
from corral.workflows.steps.tokenizer_sources import find_tokenizer, tool_format_of

_FIRST_BACKOFF_SECS = 0.25


class Connection(Struct):
    url: str


class Backend(Struct):
    runtime_type: str


class Ranks(Struct):
    dp_size: int | None = None


class LoadedTokenizer(Struct):
    hash: str
    source: str
    tool_format: ToolFormatFound | None = None


@step
async def detect_connection(context: WorkerContext) -> Outcome | Effect:
    """Wait for the engine to come up, and find its protocol."""
    worker, services = context.subject.desired, context.services
    if worker.key_lost:
        return Fail(LOST_KEY, "api_key_lost")
    endpoint = Endpoint(parse_address(worker.spec.url), worker.api_key)
    timeout = worker.spec.health.timeout_secs or services.probe_timeout_secs
    try:
        address = await detection.reach(endpoint, worker.spec.connection_mode, services.http, timeout)
    except EngineError as error:
        # An engine that is starting may refuse in many ways, but it does not redirect or send a malformed answer.
        if isinstance(error, BadResponse) or 300 <= error.status < 400:
            return Fail(error.message, "not_an_engine")
        return _key_refused(context, error) or wait_for_engine(context, error.message)
    return Done(Connection(address.url))


@step
async def detect_backend(context: WorkerContext) -> Outcome | Effect:
    """Tell which engine it is, unless the spec says."""
    endpoint = _endpoint(context)
    runtime_type: str | None = context.subject.desired.spec.runtime_type
    if runtime_type == "unspecified":
        try:
            async with detection.deadline(detection.DESCRIBE_TIMEOUT_SECS):
                runtime_type = await detection.identify(endpoint, context.services.http)
        except EngineError as error:
            return _wait_if_transient(context, error)
    if runtime_type is None or (endpoint.address.mode == "grpc" and runtime_type not in catalog.GRPC_ENGINES):
        known = ", ".join(catalog.GRPC_ENGINES)
        message = f"over gRPC Corral speaks only to {known}; register the engine's HTTP server instead"
        return Fail(message, "unsupported_engine")
    return Done(Backend(runtime_type))


@step
async def probe_model_info(context: WorkerContext) -> Outcome | Effect:
    """Ask which models it serves."""
    try:
        async with _engine(context) as engine, detection.deadline(detection.DESCRIBE_TIMEOUT_SECS):
            info = await engine.describe()
    except EngineError as error:
        return _wait_if_transient(context, error)
    launched, registered = info.handoff and info.handoff.role, context.subject.desired.spec.worker_type
    if launched and launched != registered:
        message = f"it was launched as a {launched} worker, and its worker_type is {registered}: change one of them"
        return Fail(message, "role_mismatch")
    if serve_models(context.subject.desired.spec, info.models, _bindings(context)):
        return Done(info)
    if gone := ", ".join(_bindings(context).values()):
        return wait_for_engine(context, f"it no longer lists {gone}; change the worker's `models`, or resume it")
    return wait_for_engine(context, "it lists no models; load one, or name them in the worker's `models`")


@step
async def expand_ranks(context: WorkerContext) -> Outcome:
    """Count its data-parallel ranks, which routers choose among."""
    async with _engine(context) as engine:
        return Done(Ranks(await engine.count_ranks()))


@step
async def load_tokenizer(context: WorkerContext) -> Outcome | Effect:
    """Find and store the tokenizer of each model that is served as token ids, or whose spec names one."""
    specs = {model.id: model for model in context.subject.desired.spec.models}
    named = {model.id for model in specs.values() if model.tokenizer_path}
    async with _engine(context) as engine:
        wanted = [model for model in _served_models(context) if engine.takes_token_ids or model.id in named]
        found = {model.id: await find_tokenizer(engine, model, specs.get(model.id)) for model in wanted}
        # An HTTP engine parses its own calls.
        parsed = wanted if engine.takes_token_ids else []
    if not found:
        return Done({})
    formats = {model.id: await asyncio.to_thread(tool_format_of, found[model.id][0], model) for model in parsed}
    return lambda tx: Done(
        {
            name: LoadedTokenizer(tokenizers.put(tx, bundle), source, formats.get(name))
            for name, (bundle, source) in found.items()
        }
    )


@sql_step
def apply_policies(tx: Transaction, context: WorkerContext) -> Outcome:
    """Give each of its models that has no policy the one in the worker's `policy` label."""
    worker = workers.require(tx, context.subject.id).desired
    label = next((name for name in POLICY_NAMES if name == worker.spec.labels.get(POLICY_LABEL)), None)
    stored = models.all_settings(tx)
    in_force = {}
    for model in _served_models(context) if _has_run(context, "probe_model_info") else worker.models:
        settings = stored.get(model.id, ModelSettings())
        if label and settings.policy is None:
            settings = replace(settings, policy=label)
            models.put(tx, model.id, settings, models.sources(tx).get(model.id, API_SOURCE))
        in_force[model.id] = settings.policy_in_force(worker.spec.worker_type, context.services.default_policies)
    return Done(in_force)


@sql_step
def activate(tx: Transaction, context: WorkerContext) -> Outcome:
    """Publish what was found, and let routers use the worker."""
    if context.subject.staged:
        workers.commit_staged(tx, context.subject.id)
    facts = _found_facts(context)
    worker = workers.transition(tx, context.subject.id, "activate", facts=facts, job_error=None, health_error=None)
    return Done({"models": worker.model_ids})


def as_probed(context: WorkerContext) -> Worker:
    """The job's worker as it would serve, with all that the job has found out so far."""
    worker = context.subject.desired
    return dataclasses.replace(worker, facts=_found_facts(context)) if _has_run(context, "probe_model_info") else worker


def _found_facts(context: WorkerContext) -> Facts:
    info = context.output("probe_model_info", EngineInfo)
    loaded = context.output("load_tokenizer", dict[str, LoadedTokenizer]) if _has_run(context, "load_tokenizer") else {}
    hashes = {name: tokenizer.hash for name, tokenizer in loaded.items()}
    served, listed = _served_models(context), {model.id for model in info.models}
    named = {m.id: m.engine_name for m in served if context.subject.desired.spec.models and m.engine_name in listed}
    return Facts(
        url=context.output("detect_connection", Connection).url,
        runtime_type=context.output("detect_backend", Backend).runtime_type,
        version=info.version,
        device=info.device,
        kernels=info.kernels,
        handoff=info.handoff,
        pixels=info.pixels,
        dp_size=context.output("expand_ranks", Ranks).dp_size if _has_run(context, "expand_ranks") else None,
        models=tuple(replace(model, tokenizer_hash=hashes.get(model.id)) for model in served),
        bindings=_bindings(context) | named,
        tool_formats={name: one.tool_format for name, one in loaded.items() if one.tool_format},
    )


def _has_run(context: WorkerContext, kind: str) -> bool:
    job = context.job
    return any(step.kind == kind and job.steps[step.name].state == "succeeded" for step in job.definition.steps)


def _key_refused(context: WorkerContext, error: EngineError) -> Fail | None:
    if error.status not in (401, 403):
        return None
    advice = "its api_key was refused" if context.subject.desired.api_key else "it wants an api_key"
    return Fail(f"{advice} ({error.message})", "api_key_refused")


def _wait_if_transient(context: WorkerContext, error: EngineError) -> Outcome | Effect:
    """An engine may pass its health check before it can answer anything else."""
    if error.is_retryable and not isinstance(error, BadResponse):
        return wait_for_engine(context, error.message)
    if failure := _key_refused(context, error):
        return failure
    raise error


def wait_for_engine(context: WorkerContext, reason: str) -> Outcome | Effect:
    record, timeout = context.record, context.services.startup_timeout_secs

    def wait(tx: Transaction) -> Outcome:
        if tx.now - (record.started_at or 0) >= timeout:
            return Fail(f"not up after {timeout:g} s: {reason}", "startup_timeout")
        if reason != context.subject.job_error:
            workers.update(tx, context.subject.id, job_error=reason)
        backoff = _FIRST_BACKOFF_SECS * 2 ** min(record.attempts - 1, 8)
        return Wait(min(backoff, context.services.startup_check_interval_secs), reason)

    return wait


def _endpoint(context: WorkerContext) -> Endpoint:
    return Endpoint(parse_address(context.output("detect_connection", Connection).url), context.subject.desired.api_key)


def _engine(context: WorkerContext) -> Engine:
    runtime_type = context.output("detect_backend", Backend).runtime_type
    return catalog.connect(_endpoint(context), runtime_type, context.services.http)


def _served_models(context: WorkerContext) -> tuple[ServedModel, ...]:
    return serve_models(
        context.subject.desired.spec, context.output("probe_model_info", EngineInfo).models, _bindings(context)
    )


def _bindings(context: WorkerContext) -> dict[str, str]:
    """An operator's command binds the spec's names afresh. A refresh must keep their meaning."""
    facts = context.subject.facts
    return facts.bindings if facts and context.job.workflow == REFRESH.name else {}
