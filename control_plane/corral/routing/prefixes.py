"""Which ranks hold which prompts' beginnings in their caches.

A prefix is known by the CRC of all its bytes, so its key does not depend on the blocks in which it was read.
"""

import math
from array import array
from bisect import bisect_left
from collections import OrderedDict
from collections.abc import Iterable, Iterator, Sequence
from functools import lru_cache
from itertools import islice
from typing import NamedTuple
from zlib import crc32

from corral.routing.target import Rank

#: Of a token id, and on average of a token's text.
TOKEN_BYTES = 4
_BLOCK_TOKENS = 256
_MAX_BLOCKS = 4096
# For an engine that does not tell the size of its cache.
_ASSUMED_CAPACITY = 1_000_000


@lru_cache(maxsize=16)
def block_ends(shortest: int) -> Sequence[int]:
    """In tokens. Blocks start small, so that short prompts have some, and double up to their full size."""
    small = [shortest << step for step in range(8) if shortest << step < _BLOCK_TOKENS]
    size = max(shortest, _BLOCK_TOKENS)
    return [*small, *range(size, size * _MAX_BLOCKS, size)]


def token_bytes(ids: Iterable[int]) -> bytes:
    return array("I", ids).tobytes()


class PromptBytes:
    """A whole conversation, as token ids or as the JSON text that the client wrote."""

    __slots__ = ("_ends", "_keys", "data", "tokens")

    def __init__(self, data: bytes | memoryview) -> None:
        self.data = memoryview(data)
        self.tokens = len(data) // TOKEN_BYTES
        self._ends: Sequence[int] = ()
        self._keys: list[int] = []

    def keys(self, ends: Sequence[int]) -> list[int]:
        if ends is self._ends:
            return self._keys
        keys, key, start = [], 0, 0
        for end in ends:
            if end > self.tokens:
                break
            key = crc32(self.data[start : (start := end * TOKEN_BYTES)], key)
            keys.append(key)
        self._ends, self._keys = ends, keys
        return keys


class Match(NamedTuple):
    tokens: int = 0
    #: The rank's `cache_clock` when it last used that prefix.
    used_at: float = 0


NO_MATCH = Match()


class PrefixIndex:
    """An engine is taken to evict what it used longest ago: a prefix is gone once a cacheful has been written since.

    What an engine reports is exact, and stays until it reports otherwise.
    """

    def __init__(self) -> None:
        self.ends = block_ends(_BLOCK_TOKENS)
        self.mirrored_blocks = 0
        self._max_keys = 0
        #: By key, least recently used first: each holder's `cache_clock` at its last use. Infinite if it was reported.
        self._holders: OrderedDict[int, dict[Rank, float]] = OrderedDict()

    def __len__(self) -> int:
        return len(self._holders)

    def configure(self, shortest: int, max_bytes: int) -> None:
        self.ends, self._max_keys = block_ends(shortest), max_bytes // (_BLOCK_TOKENS * TOKEN_BYTES)

    def known(self, keys: list[int]) -> list[int]:
        """Those of a prompt's first keys that some rank has held."""
        if not keys or keys[0] not in self._holders:
            return []
        return keys[: bisect_left(keys, True, key=lambda key: key not in self._holders)]

    def likely_holders(self, known: list[int], count: int) -> Iterator[Rank]:
        """The latest holders of the longest prefix, and of ever shorter ones, in case those are gone or busy."""
        depth = len(known)
        while depth:
            yield from islice(reversed(self._holders.get(known[depth - 1], {})), count)
            depth //= 8

    def match(self, known: list[int], rank: Rank) -> Match:
        if not known:
            return NO_MATCH
        holders = self._holders
        oldest = _evicted_until(rank)

        def lacks(key: int) -> bool:
            return key not in holders or holders[key].get(rank, -1) <= oldest

        if lacks(known[0]):
            return NO_MATCH
        depth = bisect_left(known, True, key=lacks) if lacks(known[-1]) else len(known)
        return Match(self.ends[depth - 1], holders[known[depth - 1]][rank])

    def record(self, keys: list[int], rank: Rank, new_tokens: int) -> None:
        """The rank has been sent this prompt."""
        rank.cache_clock += new_tokens + 1
        self._hold(keys, rank, rank.cache_clock)

    def confirm(self, keys: list[int], rank: Rank) -> None:
        self._hold(keys, rank, math.inf)

    def deny(self, keys: Iterable[int], rank: Rank) -> None:
        for key in keys:
            if (holders := self._holders.get(key)) and holders.pop(rank, None) and not holders:
                del self._holders[key]

    def held(self) -> Iterator[tuple[int, Rank, int]]:
        """Each key that is still cached, with its rank and that rank's clock then. The index may change meanwhile."""
        for key in list(self._holders):
            for rank, used_at in list(self._holders.get(key, {}).items()):
                if used_at > _evicted_until(rank):
                    yield key, rank, int(min(used_at, rank.cache_clock))

    def restore(self, key: int, rank: Rank, used_at: int) -> None:
        self._hold([key], rank, used_at)

    def _hold(self, keys: list[int], rank: Rank, used_at: float) -> None:
        # The longest first, so that it is dropped before the prefixes that lead to it.
        for key in reversed(keys):
            if (holders := self._holders.get(key)) is None:
                self._holders[key] = {rank: used_at}
            else:
                holders[rank] = max(holders.pop(rank, 0), used_at)
                self._holders.move_to_end(key)
        while len(self._holders) > self._max_keys:
            self._holders.popitem(last=False)


def _evicted_until(rank: Rank) -> float:
    return max(rank.cache_floor, rank.cache_clock - (rank.cache_capacity or _ASSUMED_CAPACITY))
