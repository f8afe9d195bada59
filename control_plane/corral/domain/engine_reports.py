"""What an engine reports about itself, in a form that is the same for every engine."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from msgspec import Struct

from corral.domain.workers import EngineModel, Handoff, PixelIntake


class EngineInfo(Struct, frozen=True):
    models: tuple[EngineModel, ...]
    version: str | None = None
    device: str | None = None
    kernels: str | None = None
    handoff: Handoff | None = None
    pixels: PixelIntake = PixelIntake()


@dataclass(frozen=True)
class Vitals:
    """None means that the engine does not report it."""

    #: The share of its KV cache that is in use, from 0 to 1.
    kv_usage: float | None = None
    kv_tokens: int | None = None
    running: int | None = None
    waiting: int | None = None


class RankLoad(Struct):
    """One data-parallel rank's load, under the names that the engines use. What is not reported is 0."""

    dp_rank: int = 0
    num_running_reqs: int = 0
    num_waiting_reqs: int = 0
    num_waiting_uncached_tokens: int = 0
    num_total_reqs: int = 0
    num_used_tokens: int = 0
    max_total_num_tokens: int = 0
    token_usage: float = 0.0
    gen_throughput: float = 0.0
    cache_hit_rate: float = 0.0
    utilization: float = 0.0
    max_running_requests: int = 0


class Stored(NamedTuple):
    """The KV event for blocks that entered the prefix cache."""

    parent: int | None
    #: Each block's hash and tokens. Each is the parent of the next.
    blocks: list[tuple[int, Sequence[int]]]


class Removed(NamedTuple):
    hashes: list[int]


class Cleared:
    pass


CacheEvent = Stored | Removed | Cleared
