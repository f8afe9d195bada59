"""A request's state in the engine, and what the scheduler and the runner exchange about it."""

from array import array
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from random import Random
from typing import Literal, NamedTuple, Protocol

from corral_worker.engine.page_pool import Block
from corral_worker.kernels import PAGE_SIZE
from corral_worker.raw import RawTensor
from corral_worker.sampling_params import SamplingParams

FinishReason = Literal["stop", "length", "error"]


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


class SwapOut(NamedTuple):
    """A preempted request's pages, to be copied into `host_kv` before the next step overwrites them."""

    host_kv: HostKV
    pages: list[int]


@dataclass(eq=False)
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
    counts: Counter[int] = field(default_factory=Counter)  # of the output's tokens
    pages: list[int] = field(default_factory=list)
    computed: int = 0  # leading tokens whose keys and values are in `pages`
    cached_tokens: int = 0  # of the prompt, found in the prefix cache
    computed_prompt_tokens: int = 0
    was_admitted: bool = False
    _blocks: list[Block] = field(default_factory=list)

    @property
    def length(self) -> int:
        return len(self.prompt) + len(self.output)

    @cached_property
    def unique_prompt_tokens(self) -> bytes:
        """As packed 64-bit integers."""
        return array("q", set(self.prompt)).tobytes()

    @cached_property
    def tile_keys(self) -> dict[int, bytes]:
        """Extra bytes for each page's hash, which identify the image tiles that start in that page."""
        keys: dict[int, bytes] = {}
        for image in self.images:
            for tile, offset in enumerate(image.offsets):
                page = offset // PAGE_SIZE
                keys[page] = keys.get(page, b"") + image.hash + array("I", (tile, offset)).tobytes()
        return keys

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

    def append(self, token: int) -> FinishReason | None:
        self.output.append(token)
        self.counts[token] += 1
        if token in self.stop_tokens:
            return "stop"
        return "length" if len(self.output) >= self.max_new_tokens else None


@dataclass(frozen=True)
class Chunk:
    """One request's tokens in a step. `pages` is a copy, since an abort may release them mid-step."""

    request: Request
    tokens: list[int]
    start: int
    pages: list[int]
    samples: bool  # it includes the request's last token, so the step yields a result
    swap_in: HostKV | None = None  # copy this into the pages from `start` on; `tokens` is then empty

    @property
    def is_in_prompt(self) -> bool:
        return self.start < len(self.request.prompt)


class SampledToken(NamedTuple):
    token: int
    logprob: float | None = None
    top_logprobs: Sequence[tuple[int, float]] = ()


#: The next token; the prompt's KV for a `prefill_only` request; or None for an error.
StepResult = SampledToken | HostKV | None


@dataclass(frozen=True)
class EngineOutput:
    request: Request
    result: StepResult
    finish: FinishReason | None
