"""A router avoids the others' workers only as far as their placements really cross its own."""

import asyncio
from types import SimpleNamespace

import pytest

from corral.dispatch.sharing import Sharing
from corral.routing.policies import POLICIES
from corral.routing.target import Shared


class Peer:
    """A router with no workers, whose messages wait until they are delivered."""

    def __init__(self, name):
        self.shared, self.sent = Shared(None, None, None, None), []
        table = SimpleNamespace(policies={"pool": POLICIES["cache_and_load"](computes_prompts=True)}, targets={})
        table.policies["pool"].parameters = SimpleNamespace(block_size=16)
        no_queues = SimpleNamespace(describe=lambda is_whole: {}, take=lambda *_, is_whole: None)
        queues = SimpleNamespace(peers=no_queues, on_room=lambda: None)
        router = SimpleNamespace(table=table, shared=self.shared, queues=queues)
        self.sharing = Sharing(router, name, lambda message, to: self.sent.append(message))

    def place(self):
        self.shared.changed_pools.add("pool")
        self.sharing.send_whole()

    def tell(self, other):
        while self.sent:
            other.sharing.receive(self.sent.pop(0))


@pytest.mark.parametrize(("hears_first", "share"), [(True, 0), (False, 1)])
async def test_placements_cross_only_if_one_was_made_without_hearing_of_the_other(hears_first, share):
    one, other = Peer("one"), Peer("other")
    for _ in range(100):
        one.place()
        if hears_first:
            one.tell(other)
        other.place()
        one.tell(other)
        other.tell(one)
        await asyncio.sleep(0)
    assert [one.shared.crossed_share, other.shared.crossed_share] == pytest.approx([share] * 2, abs=0.02)
