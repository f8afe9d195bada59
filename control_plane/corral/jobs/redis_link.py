"""Redis as a carrier of hints: arq for job wake-ups, pub/sub to announce a new snapshot.

Redis may lose everything at any time. The sweeper and the snapshot poll then do its work, a little later.
"""

import asyncio
import json
import logging
from collections import deque
from collections.abc import Awaitable, Callable, Coroutine
from contextlib import suppress
from typing import Any, NoReturn

import redis.exceptions
from arq.connections import ArqRedis
from arq.worker import Worker, func

from corral.jobs.dispatch import Dispatcher
from corral.jobs.periodic import stop
from corral.jobs.redis_url import TIMEOUT_SECS, open_pool

log = logging.getLogger(__name__)

_QUEUE = "corral:jobs"
_CHANNEL = "corral:snapshots"
_FUNCTION = "wake"
_POLL_SECS = 0.02
_WAKE_UPS_PER_JOB = 100
RECONNECT_SECS = 0.5
CLOSE_SECS = 0.2
# The sweeper finds any job whose wake-up is dropped or expires.
_MAX_UNSENT = 1000
_EXPIRY_SECS = 60
# uvloop raises RuntimeError for a write to a connection that has just been reset.
CONNECTION_ERRORS = (redis.exceptions.RedisError, OSError, RuntimeError)


def _serialize(document: Any) -> bytes:
    return json.dumps(document, default=str).encode()  # arq's default is pickle, which runs what it reads


class _Worker(Worker):
    """arq tidies up after a job in a task that nobody awaits, where a lost connection would be logged as a bug."""

    async def finish_job(self, *arguments: Any, **options: Any) -> None:
        with suppress(*CONNECTION_ERRORS):
            await super().finish_job(*arguments, **options)

    async def finish_failed_job(self, *arguments: Any, **options: Any) -> None:
        with suppress(*CONNECTION_ERRORS):
            await super().finish_failed_job(*arguments, **options)


class RedisLink:
    """A Dispatcher that reaches the runners of every process."""

    def __init__(self, url: str, own_runner: Dispatcher | None, on_snapshot: Callable[[], None]) -> None:
        pool = open_pool(url)
        self._redis = ArqRedis(pool, job_serializer=_serialize, job_deserializer=json.loads, default_queue_name=_QUEUE)
        self._own_runner = own_runner
        self._on_snapshot = on_snapshot
        self._unsent: deque[tuple[str, float]] = deque(maxlen=_MAX_UNSENT)
        self._has_snapshot = False
        self._has_unsent = asyncio.Event()
        self._is_down = False
        # arq logs each lost connection with a traceback.
        logging.getLogger("arq").setLevel(logging.CRITICAL)

    def dispatch(self, job_id: str, delay_secs: float) -> None:
        # A delayed job stays with this process's runner, as do all jobs while Redis is down.
        if self._own_runner and (delay_secs > 0 or self._is_down):
            self._own_runner.dispatch(job_id, delay_secs)
        else:
            self._unsent.append((job_id, delay_secs))
            self._has_unsent.set()

    def announce_snapshot(self) -> None:
        self._has_snapshot = True
        self._has_unsent.set()

    def loops(self) -> list[Coroutine[Any, Any, NoReturn]]:
        """To be run as tasks, and stopped before `close`."""
        receiving = [self._receive_jobs] if self._own_runner else []
        return [self._reconnecting(work) for work in (self._send, self._listen, *receiving)]

    async def close(self) -> None:
        with suppress(*CONNECTION_ERRORS):
            async with asyncio.timeout(CLOSE_SECS):
                await self._redis.connection_pool.disconnect()

    async def _reconnecting(self, work: Callable[[], Awaitable[None]]) -> NoReturn:
        while True:
            try:
                await work()
            except CONNECTION_ERRORS as error:
                if not self._is_down:
                    log.warning("Redis is unavailable, so changes take up to a second longer: %s", error)
                self._is_down = True
            except Exception:
                log.exception("The link to Redis failed")
            await asyncio.sleep(RECONNECT_SECS)

    async def _send(self) -> None:
        while True:
            self._has_unsent.clear()
            if self._has_snapshot:
                self._has_snapshot = False
                await self._redis.publish(_CHANNEL, b"")
            elif self._unsent:
                # arq spends a dozen round trips on each of its jobs, so one carries many of ours.
                batch = [self._unsent.popleft() for _ in range(min(len(self._unsent), _WAKE_UPS_PER_JOB))]
                await self._redis.enqueue_job(_FUNCTION, *batch, _expires=_EXPIRY_SECS)
            else:
                await self._has_unsent.wait()

    async def _listen(self) -> None:
        async with self._redis.pubsub() as subscription:
            await subscription.subscribe(_CHANNEL)
            is_answer_due = True
            while True:
                message = await subscription.get_message(timeout=TIMEOUT_SECS)
                if message is None and is_answer_due:
                    raise TimeoutError(f"no answer in {TIMEOUT_SECS} s")
                is_answer_due = message is None
                if message is None:
                    await subscription.ping()
                    continue
                if self._is_down:
                    log.warning("Redis is available again")
                self._is_down = False
                if message["type"] in ("subscribe", "message"):
                    self._on_snapshot()

    async def _receive_jobs(self) -> None:
        async def wake(ctx: dict[Any, Any], *args: Any, **kwargs: Any) -> None:
            assert self._own_runner
            for job_id, delay_secs in args:
                self._own_runner.dispatch(job_id, delay_secs)

        worker = _Worker(
            [func(wake, name=_FUNCTION)],
            redis_pool=self._redis,
            queue_name=_QUEUE,
            handle_signals=False,
            poll_delay=_POLL_SECS,
            job_timeout=TIMEOUT_SECS,
            keep_result=0,
            retry_jobs=False,
            job_serializer=_serialize,
            job_deserializer=json.loads,
        )
        try:
            await worker.main()
        finally:
            await stop(list(worker.tasks.values()))
