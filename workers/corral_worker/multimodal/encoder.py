"""Runs the vision tower on one image at a time, and caches the embeddings. Use it on the event loop only."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field

from cachetools import LRUCache

from corral_protos.worker_admin_pb2 import Record
from corral_worker.engine.model import VisionTower
from corral_worker.errors import QueueFull
from corral_worker.raw import RawTensor

MAX_QUEUED_BYTES = 1 << 30
# Health checks do not detect a hung tower, and other workers would wait for it forever.
TOWER_TIMEOUT_SECS = 120.0

_Key = tuple[bytes, int]  # the content hash, and the number of tiles


@dataclass
class _Job:
    task: asyncio.Task[RawTensor]
    pixel_bytes: int
    waiters: dict[asyncio.Future[RawTensor], Record] = field(default_factory=dict)


class ImageEncoder:
    def __init__(self, tower: VisionTower, cache_bytes: int, on_failure: Callable[[BaseException], None]) -> None:
        """`on_failure` is told of any error but a lack of memory, since the next image would meet it too."""
        self._tower, self._on_failure = tower, on_failure
        # Not the engine's thread: a tile takes as long as a hundred decode steps.
        self._thread = ThreadPoolExecutor(1, "tower")
        self._one_at_a_time = asyncio.Lock()
        self._jobs: dict[_Key, _Job] = {}
        self._cache: LRUCache[_Key, RawTensor] = LRUCache(cache_bytes, lambda embedding: embedding.data.nbytes)

    @property
    def queued_bytes(self) -> int:
        return sum(job.pixel_bytes for job in self._jobs.values())

    def flush(self) -> None:
        self._cache.clear()

    def submit(self, content_hash: bytes, pixels: RawTensor, record: Record) -> asyncio.Future[RawTensor]:
        """Cancelling the result drops the work, unless another request waits for the same image."""
        key = content_hash, pixels.shape[0]
        result: asyncio.Future[RawTensor] = asyncio.get_running_loop().create_future()
        if key in self._cache:
            record.embedding_cache_hits += 1
            result.set_result(self._cache[key])
            return result
        job = self._jobs.get(key) or self._start(key, pixels)
        job.waiters[result] = record
        result.add_done_callback(lambda _: self._remove_waiter(key, job, result))
        return result

    def _start(self, key: _Key, pixels: RawTensor) -> _Job:
        if self._jobs and self.queued_bytes + pixels.data.nbytes > MAX_QUEUED_BYTES:
            raise QueueFull(f"the queue is full: {len(self._jobs)} images wait for the vision tower")
        job = self._jobs[key] = _Job(asyncio.create_task(self._compute(pixels)), pixels.data.nbytes)
        job.task.add_done_callback(lambda _: self._finish(key, job))
        return job

    async def _compute(self, pixels: RawTensor) -> RawTensor:
        tiles, step = pixels.shape[0], self._tower.max_batch_tiles
        async with self._one_at_a_time:
            parts = [await self._run(pixels.rows(start, start + step)) for start in range(0, tiles, step)]
        data = bytearray().join(part.data for part in parts)
        return RawTensor(parts[0].dtype, (tiles, *parts[0].shape[1:]), memoryview(data))

    async def _run(self, tiles: RawTensor) -> RawTensor:
        try:
            async with asyncio.timeout(TOWER_TIMEOUT_SECS):
                return await asyncio.get_running_loop().run_in_executor(self._thread, self._tower.run, tiles)
        except TimeoutError:
            raise RuntimeError(f"the vision tower did not finish within {TOWER_TIMEOUT_SECS:g} s") from None

    def _remove_waiter(self, key: _Key, job: _Job, waiter: asyncio.Future[RawTensor]) -> None:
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
            if not isinstance(error, MemoryError):
                self._on_failure(error)
            return
        embedding = job.task.result()
        if embedding.data.nbytes <= self._cache.maxsize:
            self._cache[key] = embedding
        for number, (waiter, record) in enumerate(waiters):
            if number:
                record.embedding_cache_hits += 1
            else:
                record.images_encoded += 1
            waiter.set_result(embedding)
