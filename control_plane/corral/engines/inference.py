"""The requests and events of the inference interface, which are the same for every engine."""

from collections.abc import AsyncGenerator, Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from corral.domain.images import Image
from corral.domain.workers import DeferredGrammars

Feature = Literal["seed", "min_tokens", "constraint", "prompt_logprobs", "allowed_tokens"]
TensorTransport = Literal["inline", "shm", "auto"]


@dataclass(frozen=True)
class Constraint:
    kind: Literal["json_schema", "regex", "ebnf", "structural_tag"]
    text: str
    #: The client's field that asked for it.
    param: str


@dataclass(frozen=True)
class Sampling:
    """The defaults are neutral, so that every engine can be sent every value."""

    min_tokens: int = 0
    temperature: float = 1.0
    top_p: float = 1.0
    #: 0 for no limit.
    top_k: int = 0
    min_p: float = 0.0
    frequency_penalty: float = 0.0
    presence_penalty: float = 0.0
    repetition_penalty: float = 1.0
    seed: int | None = None
    logit_bias: dict[int, float] = field(default_factory=dict)
    stop_token_ids: tuple[int, ...] = ()
    ignore_eos: bool = False
    constraint: Constraint | None = None
    #: How many alternatives come with each token's logprob. None for no logprobs.
    logprobs: int | None = None
    prompt_logprobs: bool = False
    #: The client's field that asked for them.
    prompt_logprobs_param: str = "echo"
    #: Whether `logit_bias` lifts the allowed tokens far above the rest, which needs logits in float32.
    has_allowed_tokens: bool = False


class Room(NamedTuple):
    """A bootstrap room: where one worker fetches what another has computed."""

    host: str
    port: int
    number: int

    @property
    def fields(self) -> dict[str, Any]:
        return {"bootstrap_host": self.host, "bootstrap_port": self.port, "bootstrap_room": self.number}


class KvTransfer(NamedTuple):
    """What a prefill or decode leg is told, so that the KV cache gets from one to the other."""

    #: One for each choice, for SGLang and TokenSpeed.
    rooms: Sequence[Room] = ()
    #: vLLM's `kv_transfer_params`.
    parameters: Any = None
    prefill_rank: int | None = None


NO_TRANSFER = KvTransfer()


class PixelForm(NamedTuple):
    dtype: str
    #: Whether large tensors go by shared memory.
    shared: bool


@dataclass(frozen=True)
class EngineRequest:
    """One choice. Stop strings are left to the router, which alone sees text from every engine."""

    request_id: str
    prompt_ids: list[int]
    sampling: Sampling
    max_tokens: int | None = None
    rank: int | None = None
    vocab_size: int | None = None
    images: Sequence[Image] = ()
    #: With one placeholder for each image, for an engine that preprocesses them itself.
    unexpanded_ids: Sequence[int] = ()
    #: None for a leg that is told of the images, and gets no pixels.
    pixels: PixelForm | None = None
    tensor_transport: TensorTransport = "inline"
    transfer: KvTransfer = NO_TRANSFER
    #: Where prefill fetches each image's embedding.
    image_rooms: Sequence[Room] = ()
    stream: bool = True
    deferred_grammars: DeferredGrammars | None = None
    #: After the first token, it is offered the chunks of each read. They are yielded only if it returns False.
    pass_on: "Callable[[list[Tokens]], bool] | None" = None

    @property
    def room_fields(self) -> dict[str, Any] | None:
        return self.transfer.rooms[0].fields if self.transfer.rooms else None


class Logprob(NamedTuple):
    token: int
    #: None for a prompt's first token.
    value: float | None
    alternatives: Sequence[tuple[int, float]] = ()


@dataclass(slots=True)
class Tokens:
    ids: list[int]
    cached_tokens: int = 0
    logprobs: Sequence[Logprob] = ()
    prompt_logprobs: Sequence[Logprob] = ()


@dataclass(slots=True)
class Finish:
    reason: str
    completion_tokens: int
    matched_stop: int | str | None = None
    cached_tokens: int = 0
    #: A prefill leg's `kv_transfer_params`, as JSON.
    transfer: str | None = None


Events = AsyncGenerator[Tokens | Finish]
