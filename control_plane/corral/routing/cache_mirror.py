"""Keeping a prefix index exact, from the KV events that an engine sends."""

from bisect import bisect_right
from typing import NamedTuple
from zlib import crc32

from corral.domain.engine_reports import CacheEvent, Removed, Stored
from corral.routing.prefixes import TOKEN_BYTES, PrefixIndex, token_bytes
from corral.routing.target import Rank

# Over all workers of one index. Each takes about 200 bytes; those beyond are left to estimates.
_MAX_BLOCKS = 500_000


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
                if index.mirrored_blocks >= _MAX_BLOCKS:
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
