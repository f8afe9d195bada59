"""What a gRPC engine is asked, and what it answers, in no engine's own terms."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from corral.domain.images import Image
from corral.engines.handoff import Room

Feature = Literal["seed", "min_tokens", "constraint", "prompt_logprobs"]


@dataclass(frozen=True)
class Constraint:
    kind: Literal["json_schema", "regex", "ebnf"]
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


class PixelForm(NamedTuple):
    dtype: str
    #: Whether large tensors go by shared memory.
    shared: bool


@dataclass(frozen=True)
class Generation:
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
    #: Where the KV cache goes from prefill to decode, and where prefill gets each image's embedding.
    room: Room | None = None
    image_rooms: Sequence[Room] = ()
    #: vLLM's `kv_transfer_params`, as JSON.
    transfer: str | None = None
    stream: bool = True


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
    #: What a prefill leg has to tell the decode leg, as JSON.
    transfer: str | None = None
