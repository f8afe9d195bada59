"""What an engine says of its prefix cache, in no engine's own terms."""

from collections.abc import Iterator
from typing import Any

from smg_grpc_proto.generated import common_pb2 as pb

from corral.domain.engine_reports import CacheEvent, Cleared, Removed, Stored

_ON_DEVICE = (pb.KV_CACHE_TIER_UNSPECIFIED, pb.KV_CACHE_TIER_DEVICE)
# A long prompt's blocks come as several events, so that their reader can pause between them.
_MAX_BLOCKS = 500


def read_events(batch: pb.KvEventBatch) -> Iterator[CacheEvent]:
    for event in batch.events:
        if event.HasField("cleared"):
            yield Cleared()
        elif event.HasField("removed") and _is_main_cache(event.removed):
            yield from map(Removed, _slices(event.removed.block_hashes))
        # The same tokens under an adapter or a salt are of no use to a request without it.
        elif (stored := event.stored).blocks and _is_main_cache(stored) and not (stored.lora_name or stored.cache_salt):
            parent = stored.parent_block_hash if stored.HasField("parent_block_hash") else None
            for blocks in _slices(stored.blocks):
                yield Stored(parent, [(block.block_hash, block.token_ids) for block in blocks])
                parent = blocks[-1].block_hash


def _slices(items: Any) -> Iterator[list[Any]]:
    return (items[start : start + _MAX_BLOCKS] for start in range(0, len(items), _MAX_BLOCKS))


def _is_main_cache(change: Any) -> bool:
    return change.tier in _ON_DEVICE and change.locality != pb.KV_CACHE_LOCALITY_REMOTE and not change.group_idx
