"""A request's state in the engine, and what the scheduler and the runner exchange about it."""

from array import array
from collections.abc import Sequence
from dataclasses import dataclass, field
from random import Random
from typing import Literal, Protocol

from corral_worker.engine.page_pool import Block
from corral_worker.engine.token_counts import TokenCounts
from corral_worker.kernels import PAGE_SIZE
from corral_worker.raw import RawTensor
from corral_worker.sampling_params import SamplingParams

FinishReason = Literal["stop", "length", "error", "out_of_memory"]


class Grammar(Protocol):
    """One request's position in a structured-output grammar."""

    @property
    def is_terminated(self) -> bool:
        """Whether only EOS may follow."""

    @property
    def error(self) -> str:
        """Why matching failed, or an empty string."""

    def token_bitmask(self) -> bytes:
        """The allowed tokens, one bit each, least significant first."""

    def accept_token(self, token: int) -> None: ...


@dataclass(eq=False)
class Image:
    hash: bytes
    offsets: Sequence[int]  # where in the prompt each tile's tokens begin
    embedding: RawTensor | None = None  # [tiles, tile tokens, hidden_size]; set before the request is scheduled


@dataclass(eq=False)
class HostKV:
    """A request's KV in host memory: exported by prefill, received by decode, or swapped out."""

    tokens: int
    kv: RawTensor | None = None
    # Of the prompt's last token. A decode worker samples the first token from it, without a forward pass.
    hidden_state: RawTensor | None = None


@dataclass(eq=False, slots=True)
class Request:
    """One sequence. A Generate call with `n` choices has `n` of these."""

    id: str
    prompt: list[int]
    max_new_tokens: int
    min_new_tokens: int = 0
    stop_tokens: frozenset[int] = frozenset()
    sampling: SamplingParams = field(default_factory=SamplingParams)
    # Drawn from once per token, so a seed gives the same draws however the request is scheduled.
    random: Random = field(default_factory=Random)
    logprobs: int | None = None  # the number of top logprobs per token; None for no logprobs at all
    grammar: Grammar | None = None
    index: int = 0
    images: Sequence[Image] = ()
    prefill_only: bool = False  # finish after the prompt, and export its KV
    remote_prefill: bool = False  # a prefill worker computed the prompt; never recompute it here
    host_kv: HostKV | None = None  # copied into its pages when it is next admitted

    output: list[int] = field(default_factory=list)
    row: int = 0  # while it runs, its place in the tables that last from step to step
    pages: list[int] = field(default_factory=list)  # only ever appended to, and replaced when they are released
    computed: int = 0  # leading tokens whose keys and values are in `pages`
    scheduled: int = 0  # the same, once the steps in flight have run; not kept up while `is_decoding`
    stored_pages: int = 0  # leading pages that have been offered to the prefix cache
    cached_tokens: int = 0  # of the prompt, found in the prefix cache
    computed_prompt_tokens: int = 0
    was_admitted: bool = False
    is_decoding: bool = False  # it is in the scheduler's `Decoders`
    is_copying: bool = False  # its KV is moving to or from host memory
    has_ended: bool = False
    _blocks: list[Block] = field(default_factory=list)
    _draw: float | None = None
    _counts: TokenCounts | None = None
    #: Extra bytes for each page's hash, which identify the image tiles that start in that page.
    tile_keys: dict[int, bytes] = field(init=False)
    #: Whether its logits are sampled as they are, and only the token is reported.
    is_plain: bool = field(init=False)

    def __post_init__(self) -> None:
        self.tile_keys = _tile_keys(self.images)
        adjusts_logits = self.sampling.has_penalty or self.sampling.logit_bias or self.min_new_tokens or self.grammar
        self.is_plain = not adjusts_logits and self.logprobs is None

    @property
    def length(self) -> int:
        return len(self.prompt) + len(self.output)

    @property
    def counts(self) -> TokenCounts:
        """Only the repetition penalty counts the prompt."""
        if self._counts is None:
            self._counts = TokenCounts(self.prompt if self.sampling.repetition_penalty != 1 else (), self.output)
        return self._counts

    def tokens(self, start: int, count: int) -> list[int]:
        """Up to `count` tokens from position `start` of the prompt followed by the output."""
        tokens = self.prompt[start : start + count]
        start = max(start - len(self.prompt), 0)
        return tokens + self.output[start : start + count - len(tokens)]

    def blocks(self) -> list[Block]:
        """A block for each full page. The last token is left out: it must be computed to get logits."""
        for start in range(len(self._blocks) * PAGE_SIZE, self.length - PAGE_SIZE, PAGE_SIZE):
            parent, tiles = self._blocks[-1] if start else None, self.tile_keys.get(start // PAGE_SIZE, b"")
            self._blocks.append(Block.after(parent, self.tokens(start, PAGE_SIZE), tiles))
        return self._blocks

    def draw(self) -> float:
        """The random number for the next token. A step that is run again gets the same one."""
        if self._draw is None:
            self._draw = self.random.random()
        return self._draw

    def append(self, token: int) -> FinishReason | None:
        self.output.append(token)
        self._draw = None
        if token in self.stop_tokens:
            return "stop"
        return "length" if len(self.output) >= self.max_new_tokens else None


def _tile_keys(images: Sequence[Image]) -> dict[int, bytes]:
    keys: dict[int, bytes] = {}
    for image in images:
        for tile, offset in enumerate(image.offsets):
            page = offset // PAGE_SIZE
            keys[page] = keys.get(page, b"") + image.hash + array("I", (tile, offset)).tobytes()
    return keys


@dataclass(slots=True)
class Chunk:
    """Tokens of one request that are known to the host: of its prompt, or of an output that is computed again."""

    request: Request
    tokens: list[int]
    start: int
    pages: list[int]
    samples: bool  # it includes the request's last token, so the step yields a result
    hidden_state: RawTensor | None = None  # of its one token, from a prefill worker; the model does not run on it

    @property
    def is_in_prompt(self) -> bool:
        return self.start < len(self.request.prompt)


@dataclass(eq=False)
class KvCopy:
    """A copy that runs beside the steps. It holds its pages, so that none is reused before it has ended."""

    request: Request
    host_kv: HostKV
    pages: list[int]
    #: For a copy into the pages, the first token; those before it are in the prefix cache. None for one out of them.
    restore_from: int | None = None


@dataclass(slots=True)
class SampledToken:
    token: int
    logprob: float | None = None
    top_logprobs: Sequence[tuple[int, float]] = ()


#: The next token; the prompt's KV for a `prefill_only` request; or None for an error.
StepResult = SampledToken | HostKV | None


@dataclass(slots=True)
class EngineOutput:
    request: Request
    result: StepResult
    finish: FinishReason | None
