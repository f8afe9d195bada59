import pytest
from smg_grpc_proto.generated.common_pb2 import KvEventBatch

from corral.domain.engine_reports import Cleared, Removed, Stored
from corral.engines.cache_events import read_events
from corral.routing.cache_mirror import CacheMirror
from corral.routing.prefixes import PrefixIndex, PromptBytes, token_bytes
from tests.routing.ranks import make_rank

IDS = list(range(2000))


@pytest.fixture
def index():
    made = PrefixIndex()
    made.configure(16, 100 << 10)
    return made


def keys(index, ids):
    return PromptBytes(token_bytes(ids)).keys(index.ends)


def cached(index, ids, rank):
    return index.match(index.known(keys(index, ids)), rank).tokens


def test_an_estimate_is_of_whole_blocks_and_lasts_for_one_cacheful(index):
    rank, other = make_rank(0), make_rank(1)
    rank.cache_capacity = 5000
    index.record(keys(index, IDS), rank, 2000)
    assert [cached(index, IDS[:n] + [0] * 900, rank) for n in (15, 40, 700, 2000)] == [0, 32, 512, 1792]
    assert cached(index, IDS, other) == 0
    index.record(keys(index, IDS[:600]), rank, 4000)
    assert cached(index, IDS, rank) == 1792
    index.record(keys(index, [7] * 2000), rank, 2000)
    assert cached(index, IDS, rank) == 512


def test_the_index_is_bounded_and_drops_the_ends_of_old_prompts_first(index):
    rank = make_rank(0)
    for first in range(10):
        index.record(keys(index, [first, *IDS]), rank, 0)
    assert len(index) == 100
    assert [cached(index, [first, *IDS], rank) for first in (0, 1)] == [16, 1792]


@pytest.mark.parametrize("size", [1, 16, 100])
def test_events_make_it_exact_whatever_the_engines_block_size(index, size):
    rank = make_rank(0)
    rank.cache_capacity, mirror = 10, CacheMirror(rank, index)
    blocks = [(start + 1, IDS[start : start + size]) for start in range(0, 1200, size)]
    mirror.apply(Stored(None, blocks[:3]))
    mirror.apply(Stored(blocks[2][0], blocks[3:]))
    mirror.apply(Stored(99_999, [(88_888, [5] * 300)]))
    index.record(keys(index, IDS), rank, 2000)
    index.record([], rank, 2000)
    assert (cached(index, IDS, rank), cached(index, [5] * 300, rank)) == (1024, 0)
    mirror.apply(Removed([block_hash for block_hash, _ in blocks if block_hash > 600]))
    assert cached(index, IDS, rank) == 512
    mirror.apply(Cleared())
    assert (cached(index, IDS, rank), index.mirrored_blocks) == (0, 0)


def test_a_long_event_is_read_in_parts_that_join_up(index):
    rank, stored = make_rank(0), {"blocks": [{"block_hash": token + 1, "token_ids": [token]} for token in IDS]}
    mirror, parts = CacheMirror(rank, index), list(read_events(KvEventBatch(events=[{"stored": stored}])))
    for part in parts:
        mirror.apply(part)
    assert (len(parts), cached(index, IDS, rank)) == (4, 1792)
