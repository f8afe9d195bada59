"""The interface of an engine adapter. Code outside this package uses nothing else of one."""

from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator, Hashable, Iterator, Mapping
from typing import Any, ClassVar, Self

from corral.domain.engine_errors import Unsupported
from corral.domain.engine_reports import CacheEvent, EngineInfo, RankLoad, Vitals
from corral.domain.images import Image
from corral.domain.specs import Runtime
from corral.domain.words import quote
from corral.domain.workers import Endpoint
from corral.engines.inference import EngineRequest, Events, KvTransfer, Room, Sampling
from corral.engines.media.packer import Packer
from corral.transport.http1 import Response

_MAX_MESSAGE_LENGTH = 500


class Engine(ABC):
    """A client for one worker. Its calls raise EngineError; the caller sets their deadlines."""

    #: Its runtime type.
    name: ClassVar[Runtime]
    title: ClassVar[str] = "This engine"
    #: If true, the router tokenizes and calls `generate`. Otherwise it calls `forward` with the client's bytes.
    takes_token_ids: ClassVar[bool]
    #: Whether it is known to take `chat_template_kwargs`. A strict server refuses fields that OpenAI lacks.
    takes_template_variables: ClassVar[bool] = False
    #: The fields of a streamed chat that make its first token come with the prompt's token counts.
    early_usage_fields: ClassVar[Mapping[str, Any]] = {}
    #: Whether it answers a chat for an embedding model with a 500, where others give a 4xx.
    fails_chats_on_embedding_models: ClassVar[bool] = False
    #: For an engine that gives a 500 if an answer is cut inside a character: the request fields that rule that out.
    ascii_only: ClassVar[Mapping[str, str]] = {}
    #: Whether it runs many requests at once, and `read_progress` moves with each chunk of a prompt.
    batches_in_chunks: ClassVar[bool] = False
    room_bits: ClassVar[int] = 63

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
    async def read_progress(self) -> Hashable | None:
        """A value that changes while the engine works, and not when a request only arrives. None if it has none."""

    @abstractmethod
    async def flush_cache(self) -> None: ...

    @abstractmethod
    async def close(self) -> None: ...

    # Inference on token ids

    def check_supported(self, sampling: Sampling) -> None:
        """Raises Unsupported for a parameter that the engine would ignore."""
        raise self._lacks("take token ids")

    def generate(self, request: EngineRequest, metadata: Mapping[str, str]) -> Events:
        """Tokens, then one Finish. Closing the generator early stops the engine's work."""
        raise self._lacks("take token ids")

    def prefill_request(self, request: EngineRequest) -> EngineRequest:
        """The request as a prefill worker must get it."""
        return request

    async def embed(self, request_id: str, ids: list[int], metadata: Mapping[str, str]) -> list[float]:
        raise self._lacks("give embeddings", param="model")

    async def encode(
        self, request_id: str, image: Image, room: Room, packer: Packer, metadata: Mapping[str, str]
    ) -> None:
        """Returns once the work is queued. The packer must stay open until the embedding has been fetched."""
        raise self._lacks("encode images")

    def abort_in_background(self, request_id: str) -> None:
        raise self._lacks("abort requests")

    async def fetch_tokenizer(self) -> bytes:
        """A ZIP archive of the tokenizer's files."""
        raise self._lacks("send its tokenizer")

    def cache_events(self) -> AsyncGenerator[tuple[int, Iterator[CacheEvent]]]:
        """Batches of KV events, each with its rank. A gap ends it with an error, since nothing replays lost ones."""
        raise self._lacks("send KV events")

    # Inference on the client's own request

    async def forward(self, target: str, body: bytes, headers: dict[str, str]) -> Response:
        """POSTs to a path and query. It may add to `headers`. The caller must release the response."""
        raise self._lacks("take HTTP requests")

    def rank_fields(self, rank: int) -> dict[str, Any]:
        """What to add to a body so that it goes to one data-parallel rank."""
        return {}

    def prefill_fields(self, path: str, transfer: KvTransfer) -> dict[str, Any]:
        """What to add to a body for a prefill worker. UNSET removes a field."""
        raise self._lacks("prefill for another worker")

    def decode_fields(self, transfer: KvTransfer, rank: int | None) -> dict[str, Any]:
        raise self._lacks("decode for another worker")

    async def tokenize(self, model: str, text: str, *, add_special_tokens: bool) -> list[int]:
        raise self._lacks("tokenize")

    async def detokenize(self, model: str, ids: list[int]) -> str:
        raise self._lacks("detokenize")

    def quote(self, text: str) -> str:
        """Text from an engine, shortened and without its key or control characters."""
        return quote(text, [self.endpoint.api_key or ""], _MAX_MESSAGE_LENGTH, mask="[key]")

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    def _lacks(self, ability: str, param: str | None = None) -> Unsupported:
        return Unsupported(f"{self.title} cannot {ability}", param=param)
