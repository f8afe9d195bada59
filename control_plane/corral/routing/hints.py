"""What routers tell each other. None of it has a prompt's text, and none of it is needed to serve a request.

A state replaces the sender's last one, and is repeated each second, so a lost message does no lasting harm.
"""

from typing import NamedTuple

from msgspec import Struct

from corral.domain.keys import PriorityClass


class Place(NamedTuple):
    worker_id: str
    #: Its position among the worker's ranks.
    rank: int


class RankState(Struct, array_like=True):
    in_flight: int
    #: The prompts that have had no first token, oldest first: a number, uncached tokens, and whether it streams.
    prefills: list[tuple[int, int, bool]]


class WorkerState(Struct, array_like=True):
    """The sender's requests at one worker."""

    ranks: list[RankState]
    unanswered: int
    #: All that it has sent there, and the capacity that it has learned, with the time of that.
    sent: int
    learned: tuple[int, float] | None


class Placement(Struct, array_like=True):
    place: Place
    #: The CRCs of the prompt's prefixes, as 32-bit words.
    keys: bytes
    new_tokens: int


class Pin(Struct, array_like=True):
    #: A hash of the routing key.
    digest: int
    places: list[Place]
    #: Of two, the one that has moved more often wins, and then the older.
    moves: int
    made_at: float


class PoolNews(Struct, array_like=True):
    placements: list[Placement]
    pins: list[Pin]


class Turn(NamedTuple):
    """A waiting request's claim to the next slot. The lowest goes first."""

    #: Its class's position, or -1 if that class is starving.
    rank: int
    served: float
    arrived_at: float
    router_id: str


class QueueState(Struct, array_like=True):
    """For a model, or for the models that share workers."""

    head: Turn | None
    #: The slots that it wants left free for interactive requests.
    headroom: int
    #: By class: how far service has come, the keys whose service has changed, and the requests started since.
    clocks: dict[PriorityClass, float]
    served: list[tuple[PriorityClass, str, float]]
    started: list[PriorityClass]


class Hints(Struct, tag=1, array_like=True):
    router_id: str
    number: int
    started_at: float
    #: Whether the workers and queues that it leaves out have nothing, or are only unchanged.
    is_whole: bool
    workers: dict[str, WorkerState]
    #: By the name of the pool's policy instance.
    pools: dict[str, PoolNews]
    queues: dict[str, QueueState]
    #: Above that of every placement that the sender had heard of, if this has placements.
    clock: int


class IndexWanted(Struct, tag=2, array_like=True):
    """From a new router, to one that has run for longer."""

    router_id: str
    to: str


class IndexPart(Struct, tag=3, array_like=True):
    to: str
    pool: str
    #: Each with the tokens that have been written to its cache.
    places: list[tuple[Place, int]]
    #: Least recently used first: a prefix's key, a position in `places`, and that place's clock at the last use.
    prefixes: list[tuple[int, int, int]]
    pins: list[Pin]


Message = Hints | IndexWanted | IndexPart
