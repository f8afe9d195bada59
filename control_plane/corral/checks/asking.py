"""Putting one check to one worker, and judging its answer by itself."""

import asyncio
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Protocol

from corral.checks.answers import read_answer
from corral.checks.partners import partner_sets
from corral.checks.progress import MAX_QUEUE_SECS, Progress
from corral.checks.requests import EMBEDDINGS, has_image, requests_for, with_fields
from corral.checks.results import Result, excerpt, failure_of
from corral.domain.check_policy import CheckPolicy, ModelCheck
from corral.domain.checks import GENERATES, CheckRequest, CheckResponse, FailureCode
from corral.domain.engine_errors import EngineError, KeyRefused, ModelGone, NotDelivered
from corral.domain.snapshot import Snapshot
from corral.domain.specs import ModelSettings
from corral.domain.workers import Worker
from corral.engines import catalog
from corral.jobs.periodic import stop

# A partner may be the one that hangs, so the next set is tried beside it after this long.
_NEXT_PARTNERS_SECS = 3.0
_BACK_PRESSURE, _NO_SUCH_ROUTE = (408, 429), (404, 405, 501)


class Sender(Protocol):
    async def send(self, workers: Sequence[Worker], settings: ModelSettings, check: CheckRequest) -> CheckResponse: ...


class Asker:
    def __init__(
        self, sender: Sender, progress: Progress, policy: CheckPolicy, snapshot: Callable[[], Snapshot]
    ) -> None:
        self._sender, self._progress, self._policy, self._snapshot = sender, progress, policy, snapshot

    async def ask(self, worker: Worker, asked: ModelCheck) -> Result:
        """A disaggregated worker passes if it does with any of its sets of partners."""
        check, is_encoder = asked.check, worker.spec.worker_type == "encode"
        if is_encoder and (check.expect is not None or check.compare) and not has_image(check):
            asked = ModelCheck(asked.model, GENERATES)  # its answer would say nothing about an encoder
        untried = partner_sets(worker, asked.model, self._snapshot(), has_image=is_encoder or has_image(check))
        if not untried:
            return Result(asked, "no_partners", "it has no ready partners yet")
        tries: list[asyncio.Task[Result]] = []
        try:
            while untried or not all(one.done() for one in tries):
                if untried:
                    tries.append(asyncio.create_task(self._ask_with([worker, *untried.pop()], asked)))
                running, patience = [one for one in tries if not one.done()], _NEXT_PARTNERS_SECS if untried else None
                await asyncio.wait(running, timeout=patience, return_when=asyncio.FIRST_COMPLETED)
                for result in (one.result() for one in tries if one.done()):
                    if result.outcome in ("passed", "skipped"):
                        return result
        finally:
            await stop(tries)
        return _blame(worker, [one.result() for one in tries])

    async def _ask_with(self, workers: Sequence[Worker], asked: ModelCheck) -> Result:
        settings = self._snapshot().settings_of(asked.model)
        silence_limit = self._policy.silence_limit(settings)
        timeout = asked.check.timeout_secs or silence_limit
        answering = asyncio.create_task(self._try_routes(workers, settings, asked))
        try:
            match await self._progress.wait(answering, workers, timeout, silence_limit):
                case "silent":
                    return _failed(workers, asked, "timeout", f"no answer, and no sign of work, for {timeout:g} s")
                case "busy":
                    return Result(asked, "busy", f"it has been busy with other requests for {MAX_QUEUE_SECS:g} s")
            return answering.result()
        finally:
            await stop([answering])

    async def _try_routes(self, workers: Sequence[Worker], settings: ModelSettings, asked: ModelCheck) -> Result:
        worker, refusals, faults = workers[0], list[CheckResponse](), list[CheckResponse]()
        assert worker.facts
        model = next(model for model in worker.models if model.id == asked.model)
        engine = catalog.engine_class(worker.endpoint, worker.facts.runtime_type)
        for request in requests_for(asked.check, model, needs_image=worker.spec.worker_type == "encode"):
            response = await self._sender.send(workers, settings, request)
            if response.error and response.error.status == 500 and engine.ascii_only and not asked.check.compare:
                response = await self._sender.send(workers, settings, with_fields(request, engine.ascii_only))
            if (error := response.error) is None:
                result = _judge(workers, asked, response.body)
                if result.failure and faults and request.path == EMBEDDINGS:  # as a reranker does
                    return Result(asked, "skipped", "it does not apply to a model that neither generates nor embeds")
                return result
            if error.status == 500 and request.path != EMBEDDINGS and engine.fails_chats_on_embedding_models:
                faults.append(response)
            elif error.status in (401, *_BACK_PRESSURE) or (error.status >= 500 and error.status != 501):
                return await self._explain(workers, asked, response)
            else:
                refusals.append(response)
        if faults or (refusals and asked.check.expect is not None):
            return await self._explain(workers, asked, (faults or refusals)[0])
        if not refusals:
            return Result(asked, "skipped", "it does not apply to a model that only embeds")
        error = refusals[0].error
        assert error
        is_refused = isinstance(error, EngineError) and error.status not in _NO_SUCH_ROUTE
        refusal = _failed(workers, asked, "error", f"its peers take the request, and {error.message}", error.message)
        note = f"it does not apply to this model: {error}"
        return Result(asked, "skipped", note, failure_if_peers_pass=refusal.failure if is_refused else None)

    async def _explain(self, workers: Sequence[Worker], asked: ModelCheck, response: CheckResponse) -> Result:
        error = response.error
        assert error
        is_full = error.status == 503 and any(one.in_flight for one in await self._progress.traffic(workers[0]))
        code: FailureCode = "refused" if error.status == 503 else "error"
        if isinstance(error, NotDelivered | ModelGone):
            code = "unreachable"
        elif is_full or error.status in _BACK_PRESSURE:
            return Result(asked, "busy", f"it has no room for the check {asked.check.name!r}: {error.message}")
        elif not isinstance(error, EngineError):  # such as an image that cannot be fetched
            return Result(asked, "skipped", f"the check could not be sent: {error.message}")
        failed = _failed(workers, asked, code, error.message, error.message)
        return replace(failed, failed_worker_id=response.failed_worker_id, is_key_refused=isinstance(error, KeyRefused))


def _judge(workers: Sequence[Worker], asked: ModelCheck, body: bytes) -> Result:
    answer, check = read_answer(body), asked.check
    if answer is None:
        return _failed(workers, asked, "error", "its response is not an answer", body.decode(errors="replace"))
    if answer.is_empty:
        return _failed(workers, asked, "empty", "its answer is empty")
    if not check.accepts(answer.text):
        problem = f"expected a match for {check.expect!r}, and got {excerpt(answer, workers[0])}"
        return _failed(workers, asked, "wrong_answer", problem, answer.text)
    return Result(asked, "passed", answer=answer)


def _failed(workers: Sequence[Worker], asked: ModelCheck, code: FailureCode, problem: str, got: str = "") -> Result:
    worker, *partners = workers
    together = f" (with {' and '.join(partner.spec.url for partner in partners)})" if partners else ""
    return Result(asked, "failed", failure=failure_of(asked, worker, code, problem + together, got))


def _blame(worker: Worker, results: Sequence[Result]) -> Result:
    """No set of partners has passed. The worker has failed only if no partner is known to be the cause."""
    if busy := next((result for result in results if result.outcome == "busy"), None):
        return busy
    own = next((result for result in results if result.failed_worker_id in (None, worker.id)), None)
    if own is None and len({result.failed_worker_id for result in results}) > 1:
        own = results[0]  # several partners fail with it
    assert results[0].failure
    return own or Result(
        results[0].asked,
        "no_partners",
        f"its partner is at fault: {results[0].failure.reason}",
        failed_worker_id=results[0].failed_worker_id,
    )
