"""What every engine looks like from outside its adapter."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Self

from msgspec import Struct

from corral.domain.errors import CorralError
from corral.domain.workers import Endpoint, EngineModel, Handoff, PixelIntake

_MAX_MESSAGE_LENGTH = 500


class EngineError(CorralError):
    """A call failed. `status` is what a client should be told."""

    status = 502
    code = "worker_error"

    @property
    def is_fault(self) -> bool:
        """Whether it counts against the worker. A client's mistake or back-pressure does not."""
        return self.status >= 500 and self.status not in (501, 503)

    @property
    def is_retryable(self) -> bool:
        return self.status in (408, 429, 500, 502, 503, 504)


class TransportError(EngineError):
    """The engine could not be reached, or went away."""

    code = "worker_unreachable"
    #: What to call it, where a request has several.
    who = "worker"


class NotDelivered(TransportError):
    """The engine cannot have begun on the request: no connection could be made, or it declined the stream."""


class DeadConnection(TransportError):
    """An open connection stopped carrying data, while new ones work. The engine may have begun on the request."""


class PeerFailed(EngineError):
    """One leg of a request gave up because of another, which its message may name."""

    code = "transfer_failed"


class BadAnswer(EngineError):
    """The engine is up, and what it says makes no sense."""


class Unsupported(EngineError):
    """This kind of engine cannot do what was asked. Another kind may."""

    status = 400
    code = "unsupported_parameter"


class KeyRefused(EngineError):
    """The engine turned down a request for its key. That is the worker's key, never the client's."""

    def __init__(self) -> None:
        super().__init__("The worker refused its api_key, or wants one")


class ModelGone(EngineError):
    """Another engine has taken the worker's port."""

    status = 503
    code = "no_available_workers"

    def __init__(self, model_id: str) -> None:
        super().__init__(f"The worker no longer serves the model {model_id}, and no other could take the request")


class EngineInfo(Struct, frozen=True):
    models: tuple[EngineModel, ...]
    version: str | None = None
    device: str | None = None
    kernels: str | None = None
    handoff: Handoff | None = None
    pixels: PixelIntake = PixelIntake()


@dataclass(frozen=True)
class Vitals:
    """An engine's own account of its state. None is what it does not tell."""

    #: The share of its KV cache that is in use, from 0 to 1.
    kv_usage: float | None = None
    kv_tokens: int | None = None
    running: int | None = None
    waiting: int | None = None


class RankLoad(Struct):
    """One data-parallel rank's load, under the names that the engines use. What one does not tell is 0."""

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


class Engine(ABC):
    """A connection to one worker. Its calls raise EngineError; the caller sets their deadlines."""

    def __init__(self, endpoint: Endpoint) -> None:
        self.endpoint = endpoint
        #: Where requests name no model, each new connection is first checked to lead to this one.
        self.required_model: str | None = None

    @abstractmethod
    async def check_health(self) -> None: ...

    @abstractmethod
    async def describe(self) -> EngineInfo: ...

    @abstractmethod
    async def count_ranks(self) -> int | None:
        """The number of data-parallel ranks, if the engine says."""

    @abstractmethod
    async def read_vitals(self) -> Vitals: ...

    @abstractmethod
    async def read_loads(self) -> list[RankLoad]:
        """Empty if the engine does not report them."""

    @abstractmethod
    async def flush_cache(self) -> None: ...

    @abstractmethod
    async def close(self) -> None: ...

    def quote(self, text: str) -> str:
        """An engine's own words, made fit to store and show."""
        if self.endpoint.api_key:
            text = text.replace(self.endpoint.api_key, "[key]")
        text = " ".join(text[: _MAX_MESSAGE_LENGTH * 4].split())[:_MAX_MESSAGE_LENGTH]
        return "".join(character for character in text if character.isprintable())

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()


def positive_int(value: object) -> int | None:
    return int(value) if isinstance(value, int | float) and 1 <= value < 2**31 else None
