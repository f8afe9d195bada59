"""Images' embeddings: from a cache, or from the tower, one image at a time. Runs on the event loop only."""

import asyncio
from collections import OrderedDict
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field

from corral_protos.worker_admin_pb2 import Record
from corral_worker.errors import QueueFull
from corral_worker.raw import RawTensor
from corral_worker.server.model import Tower

MOST_QUEUED_BYTES = 1 << 30
# Health checks do not notice a tower that hangs, and other workers would wait for it without end.
HUNG_SECS = 120.0

_Key = tuple[bytes, int]  # the content hash, and the number of tiles


@dataclass
class _Job:
    task: asyncio.Task[RawTensor]
    pixel_bytes: int
    waiters: dict[asyncio.Future[RawTensor], Record] = field(default_factory=dict)


class Embeddings:
    def __init__(self, tower: Tower, cache_bytes: int) -> None:
        self._tower = tower
        # Not the engine's thread: a tile takes as long as a hundred decode steps.
        self._thread = ThreadPoolExecutor(1, "tower")
        self._turn = asyncio.Lock()
        self._jobs: dict[_Key, _Job] = {}
        self._cache: OrderedDict[_Key, RawTensor] = OrderedDict()  # least recently used first
        self._cache_bytes, self._cached_bytes = cache_bytes, 0

    @property
    def queued_bytes(self) -> int:
        return sum(job.pixel_bytes for job in self._jobs.values())

    def flush(self) -> None:
        self._cache.clear()
        self._cached_bytes = 0

    def submit(self, content_hash: bytes, pixels: RawTensor, record: Record) -> asyncio.Future[RawTensor]:
        """Cancelling the result drops the work, unless another request waits for the same image."""
        key = content_hash, pixels.shape[0]
        result: asyncio.Future[RawTensor] = asyncio.get_running_loop().create_future()
        if key in self._cache:
            self._cache.move_to_end(key)
            record.embedding_cache_hits += 1
            result.set_result(self._cache[key])
            return result
        job = self._jobs.get(key) or self._start(key, pixels)
        job.waiters[result] = record
        result.add_done_callback(lambda _: self._leave(key, job, result))
        return result

    def _start(self, key: _Key, pixels: RawTensor) -> _Job:
        if self._jobs and self.queued_bytes + pixels.data.nbytes > MOST_QUEUED_BYTES:
            raise QueueFull(f"the queue is full: {len(self._jobs)} images wait for the vision tower")
        job = self._jobs[key] = _Job(asyncio.create_task(self._compute(pixels)), pixels.data.nbytes)
        job.task.add_done_callback(lambda _: self._finish(key, job))
        return job

    async def _compute(self, pixels: RawTensor) -> RawTensor:
        tiles, step = pixels.shape[0], self._tower.tiles_at_once
        async with self._turn:
            parts = [await self._run(pixels.rows(start, start + step)) for start in range(0, tiles, step)]
        data = bytearray().join(part.data for part in parts)
        return RawTensor(parts[0].dtype, (tiles, *parts[0].shape[1:]), memoryview(data))

    async def _run(self, tiles: RawTensor) -> RawTensor:
        try:
            async with asyncio.timeout(HUNG_SECS):
                return await asyncio.get_running_loop().run_in_executor(self._thread, self._tower.run, tiles)
        except TimeoutError:
            raise RuntimeError(f"the vision tower gave nothing for {HUNG_SECS:g} s") from None

    def _leave(self, key: _Key, job: _Job, waiter: asyncio.Future[RawTensor]) -> None:
        del job.waiters[waiter]
        if not job.waiters and job.task.cancel():
            del self._jobs[key]

    def _finish(self, key: _Key, job: _Job) -> None:
        if job.task.cancelled():
            return
        del self._jobs[key]
        waiters = [(waiter, record) for waiter, record in job.waiters.items() if not waiter.done()]
        if error := job.task.exception():
            for waiter, _ in waiters:
                waiter.set_exception(error)
            return
        self._store(key, job.task.result())
        for number, (waiter, record) in enumerate(waiters):
            if number:
                record.embedding_cache_hits += 1
            else:
                record.images_encoded += 1
            waiter.set_result(job.task.result())

    def _store(self, key: _Key, embedding: RawTensor) -> None:
        if embedding.data.nbytes > self._cache_bytes:
            return
        self._cache[key] = embedding
        self._cached_bytes += embedding.data.nbytes
        while self._cached_bytes > self._cache_bytes:
            self._cached_bytes -= self._cache.popitem(last=False)[1].data.nbytes
