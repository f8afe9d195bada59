"""Choosing the requests of which a record is kept: those that failed, were retried or were slow."""

from collections import Counter
from datetime import UTC, datetime, timedelta

from corral.domain.request_records import RequestRecord
from corral.telemetry.context import RequestContext

# Between two writes, for each kind of status. So a flood from one key hides nothing of the others.
_MAX_OF_KEY, _MAX_OF_ALL = 50, 200
_QUEUED_SECS = 0.25


class RequestLog:
    def __init__(self, router: str, slow_secs: float) -> None:
        self._router, self._slow_secs = router, slow_secs
        self._records: list[RequestRecord] = []
        self._counts: Counter[tuple[str, int]] = Counter()

    def take(self) -> list[RequestRecord]:
        taken, self._records, self._counts = self._records, [], Counter()
        return taken

    def consider(self, context: RequestContext, path: str, secs: float) -> None:
        is_slow = context.queue_secs >= _QUEUED_SECS or (context.first_token_secs or secs) >= self._slow_secs
        if not (is_slow or context.status >= 400 or context.failed_tries):
            return
        own, everyone = (context.caller.name, context.status // 100), ("", context.status // 100)
        if self._counts[own] < _MAX_OF_KEY and self._counts[everyone] < _MAX_OF_ALL:
            self._counts.update((own, everyone))
            self._records.append(self._record(context, path, secs))

    def _record(self, context: RequestContext, path: str, secs: float) -> RequestRecord:
        tries = list(context.failed_tries)
        if context.tries > len(tries):
            answering = (worker for worker in context.workers if worker.spec.worker_type in ("regular", "decode"))
            tries.append(context.describe_try(next(answering, None), context.status, context.error, None))
        return RequestRecord(
            id=context.id,
            at=datetime.now(UTC) - timedelta(seconds=secs),
            key=context.caller.name,
            priority=context.caller.priority,
            router=self._router,
            path=path,
            route=context.route,
            model=context.counts.model if context.counts else None,
            status=context.status,
            error=context.error,
            duration_secs=round(secs, 4),
            queue_secs=round(context.queue_secs, 4),
            first_token_secs=context.first_token_secs and round(context.first_token_secs, 4),
            prompt_tokens=context.prompt_tokens,
            cached_tokens=context.cached_tokens,
            output_tokens=context.output_tokens,
            tries=tries,
        )
