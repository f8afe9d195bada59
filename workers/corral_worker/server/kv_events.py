"""Publishes changes of the prefix cache, for cache-aware routers."""

import asyncio
import contextlib
import time
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence

from smg_grpc_proto.generated import common_pb2 as pb

from corral_worker.engine.page_pool import Block, CacheEvent, Cleared, Evicted
from corral_worker.kernels import PAGE_SIZE

_SNAPSHOT_CHUNK_BLOCKS = 4096
MAX_UNREAD_BATCHES = 4096

#: None ends the subscription of a reader that has fallen too far behind.
Subscription = asyncio.Queue[pb.KvEventBatch | None]


class KvEventPublisher:
    def __init__(self) -> None:
        self._sequence = 1
        self._cached: dict[int, Block] = {}
        self._subscriptions: set[Subscription] = set()

    def publish(self, events: Sequence[CacheEvent]) -> None:
        if not events:
            return
        for event in events:
            if isinstance(event, Block):
                self._cached[event.hash] = event
            elif isinstance(event, Evicted):
                self._cached.pop(event.hash, None)
            else:
                self._cached.clear()
        self._sequence += 1
        batch = _batch(self._sequence, events) if self._subscriptions else None
        for queue in list(self._subscriptions):
            if queue.qsize() < MAX_UNREAD_BATCHES:
                queue.put_nowait(batch)
            else:
                queue.put_nowait(None)
                self._subscriptions.remove(queue)

    @contextlib.contextmanager
    def subscribe(self) -> Iterator[tuple[Iterator[pb.KvEventBatch], Subscription]]:
        """Yields a snapshot of the cache, and a queue of later changes. No history is kept, so there is no replay."""
        queue: Subscription = asyncio.Queue()
        self._subscriptions.add(queue)
        try:
            yield _snapshot(self._sequence, list(self._cached.values())), queue
        finally:
            self._subscriptions.discard(queue)


def _snapshot(sequence: int, cached: list[Block]) -> Iterator[pb.KvEventBatch]:
    children: dict[int | None, list[Block]] = defaultdict(list)
    for block in cached:
        children[block.parent].append(block)
    events: list[CacheEvent] = [Cleared()]
    stack = children[None]
    while stack:
        events.append(block := stack.pop())
        stack += children[block.hash]
    # The last chunk's number is `sequence` and the first's at least 1, which limits how many there can be.
    size = max(_SNAPSHOT_CHUNK_BLOCKS, -(-len(events) // sequence))
    starts = range(0, len(events), size)
    for index, start in enumerate(starts):
        batch = _batch(sequence - len(starts) + 1 + index, events[start : start + size])
        batch.snapshot.CopyFrom(pb.KvSnapshotChunk(index=index, count=len(starts), blocks=len(events) - 1))
        yield batch


def _batch(sequence: int, events: Iterable[CacheEvent]) -> pb.KvEventBatch:
    batch = pb.KvEventBatch(sequence_number=sequence, timestamp=time.time())
    last: CacheEvent | None = None
    for event in events:
        if isinstance(event, Block):
            if not (isinstance(last, Block) and last.hash == event.parent):
                batch.events.add(stored=pb.KvBlocksStored(parent_block_hash=event.parent))
            batch.events[-1].stored.blocks.add(block_hash=event.hash, token_ids=event.token_ids, block_size=PAGE_SIZE)
        elif isinstance(event, Evicted):
            if not isinstance(last, Evicted):
                batch.events.add()
            batch.events[-1].removed.block_hashes.append(event.hash)
        else:
            batch.events.add(cleared=pb.KvCacheCleared())
        last = event
    return batch
