"""The prefix index's fixed limits, as docs/limits.md gives them."""

import pytest

from corral.engines.cache_events import Removed, Stored
from corral.routing.cache_mirror import CacheMirror
from corral.routing.prefixes import PrefixIndex
from tests.routing.ranks import make_rank
from tests.routing.test_prefixes import cached, keys


@pytest.fixture
def index():
    made = PrefixIndex()
    made.configure(16, 1 << 26)
    return made


def test_only_the_first_million_tokens_of_a_prompt_count_as_cached(index):
    rank, prompt = make_rank(0), range(1_200_000)
    rank.cache_capacity = 10_000_000
    index.record(keys(index, prompt), rank, len(prompt))
    assert 1_000_000 <= cached(index, prompt, rank) < 1_100_000


def test_reported_blocks_past_half_a_million_are_ignored_until_others_are_removed(index):
    full, rank = CacheMirror(make_rank(0), index), make_rank(1)
    full.apply(Stored(None, [(block_hash, [0]) for block_hash in range(499_999)]))
    mirror, prompt = CacheMirror(rank, index), [7] * 32
    stored = Stored(None, [(1, prompt[:16]), (2, prompt[16:])])
    mirror.apply(stored)
    assert cached(index, prompt, rank) == 16
    full.apply(Removed([0]))
    mirror.apply(stored)
    assert cached(index, prompt, rank) == 32
