from corral_worker.engine.page_pool import Block, Evicted
from corral_worker.server import kv_events
from corral_worker.server.kv_events import KvEventPublisher


def test_a_large_snapshot_comes_in_numbered_chunks_with_parents_first(monkeypatch):
    monkeypatch.setattr(kv_events, "_SNAPSHOT_CHUNK_BLOCKS", 2)
    events, chain = KvEventPublisher(), [Block.after(None, [0] * 16)]
    for token in range(1, 6):
        chain.append(Block.after(chain[-1], [token] * 16))
    for event in [*reversed(chain), Evicted(chain[4].hash)]:
        events.publish([event])
    with events.subscribe() as (snapshot, _):
        chunks = list(snapshot)
    assert [(chunk.sequence_number, chunk.snapshot.index, chunk.snapshot.count) for chunk in chunks] == [
        (6, 0, 3),
        (7, 1, 3),
        (8, 2, 3),
    ]
    blocks = [block for chunk in chunks for event in chunk.events for block in event.stored.blocks]
    assert [block.token_ids[0] for block in blocks] == [0, 1, 2, 3]


def test_a_subscriber_that_does_not_read_is_dropped(monkeypatch):
    monkeypatch.setattr(kv_events, "MAX_UNREAD_BATCHES", 2)
    events = KvEventPublisher()
    with events.subscribe() as (_, changes):
        for number in range(9):
            events.publish([Evicted(number), Evicted(-1)])
        first, _, end = (changes.get_nowait() for _ in range(changes.qsize()))
    assert (first.events[0].removed.block_hashes, end) == ([0, -1], None)
