"""Keeping a prefix index exact, from the KV events that an engine sends."""

import asyncio
from bisect import bisect_right
from contextlib import aclosing
from typing import NamedTuple
from zlib import crc32

from corral.engines.base import DeadConnection, EngineError, Unsupported
from corral.engines.cache_events import CacheEvent, Removed, Stored
from corral.engines.grpc import GrpcEngine
from corral.routing.prefixes import TOKEN_BYTES, PrefixIndex, token_bytes
from corral.routing.target import Connect, Rank, Target

_FIRST_RETRY_SECS, _LONGEST_RETRY_SECS = 0.25, 30.0
# Over all workers of one index. Each takes about 200 bytes; those beyond are left to estimates.
_MOST_BLOCKS = 500_000


class _Block(NamedTuple):
    #: The CRC and the length of the prefix that it ends.
    key: int
    tokens: int
    indexed: tuple[int, ...] = ()


_ROOT = _Block(0, 0)


class CacheMirror:
    """One rank's blocks, by the engine's own hashes."""

    def __init__(self, rank: Rank, index: PrefixIndex) -> None:
        self._rank = rank
        self._index = index
        self._blocks: dict[int, _Block] = {}

    def apply(self, event: CacheEvent) -> None:
        if isinstance(event, Stored):
            self._store(event)
        elif isinstance(event, Removed):
            self._remove(event.hashes)
        else:
            self.clear()

    def clear(self) -> None:
        blocks, self._blocks = self._blocks, {}
        self._index.mirrored_blocks -= len(blocks)
        self._index.deny((key for block in blocks.values() if block.indexed for key in block.indexed), self._rank)
        self._rank.cache_floor = self._rank.cache_clock

    def _store(self, event: Stored) -> None:
        index = self._index
        new_keys: list[int] = []
        parent = _ROOT if event.parent is None else self._blocks.get(event.parent)
        if parent is None:  # stored before the subscription began, so its tokens are unknown
            return
        for block_hash, ids in event.blocks:
            if block_hash not in self._blocks:
                if index.mirrored_blocks >= _MOST_BLOCKS:
                    break
                index.mirrored_blocks += 1
            data, start, end = token_bytes(ids), parent.tokens, parent.tokens + len(ids)
            ends = index.ends[bisect_right(index.ends, start) : bisect_right(index.ends, end)]
            keys = tuple(crc32(data[: (at - start) * TOKEN_BYTES], parent.key) for at in ends)
            parent = self._blocks[block_hash] = _Block(crc32(data, parent.key), end, keys)
            new_keys += keys
        index.confirm(new_keys, self._rank)

    def _remove(self, hashes: list[int]) -> None:
        for block_hash in hashes:
            if block := self._blocks.pop(block_hash, None):
                self._index.mirrored_blocks -= 1
                self._index.deny(block.indexed, self._rank)


async def follow_cache(target: Target, index: PrefixIndex, connect: Connect) -> None:
    """Until it is cancelled, or the engine says that it sends no events."""
    assert target.worker.facts
    pause = _FIRST_RETRY_SECS
    async with connect(target.worker.endpoint, target.worker.facts.runtime_type) as engine:
        assert isinstance(engine, GrpcEngine)
        while True:
            mirrors: dict[int, CacheMirror] = {}
            try:
                async with aclosing(engine.cache_events()) as batches:
                    async for number, events in batches:
                        if 0 <= number < len(target.ranks):
                            mirror = mirrors.setdefault(number, CacheMirror(target.ranks[number], index))
                            for event in events:
                                mirror.apply(event)
                                await asyncio.sleep(0)
                        pause = _FIRST_RETRY_SECS
            except Unsupported:
                return
            except DeadConnection:  # the engine has just answered
                pause = _FIRST_RETRY_SECS
            except EngineError:
                pass
            finally:
                for mirror in mirrors.values():
                    mirror.clear()
            await asyncio.sleep(pause)
            pause = min(2 * pause, _LONGEST_RETRY_SECS)
