"""A request's state in the engine, and the messages about it."""

from array import array
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from random import Random
from typing import Literal, NamedTuple, Protocol

from corral_worker.cache.blocks import Block
from corral_worker.cache.pages import PAGE_SIZE
from corral_worker.raw import RawTensor
from corral_worker.scheduler.sampling import Sampling

FinishReason = Literal["stop", "length", "error"]


class Guide(Protocol):
    """Follows a request's output through a grammar."""

    @property
    def is_done(self) -> bool:
        """Whether only the end of the sequence may follow."""

    @property
    def error(self) -> str:
        """Why the grammar can no longer be followed, if it cannot."""

    def allowed(self) -> bytes:
        """A bit for each token, the lowest first."""

    def advance(self, token: int) -> None: ...


@dataclass(eq=False)
class Image:
    hash: bytes
    offsets: Sequence[int]  # where in the prompt each tile's tokens begin
    embedding: RawTensor | None = None  # [tiles, tile tokens, hidden_size], by the time the prompt is computed


@dataclass(eq=False)
class Saved:
    """A request's keys and values, outside the cache."""

    tokens: int
    kv: RawTensor | None = None
    # Of a prompt's last token. With it, another worker samples the first token and computes nothing.
    final_state: RawTensor | None = None


class Spill(NamedTuple):
    """Pages that a request has lost. They are to be copied into `saved` before anything overwrites them."""

    saved: Saved
    pages: list[int]


@dataclass(eq=False)
class Request:
    """One choice of a call."""

    id: str
    prompt: list[int]
    max_new_tokens: int
    min_new_tokens: int = 0
    stop_tokens: frozenset[int] = frozenset()
    sampling: Sampling = field(default_factory=Sampling)
    # Drawn from once per token, so a seed gives the same draws however the request is scheduled.
    random: Random = field(default_factory=Random)
    logprobs: int | None = None  # how many alternatives come with each token's own
    guide: Guide | None = None
    index: int = 0
    images: Sequence[Image] = ()
    exports: bool = False  # it ends with its prompt, which is saved for another worker
    is_imported: bool = False  # another worker computed its prompt, and this one never may
    saved: Saved | None = None  # goes into its pages when it is next admitted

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
    def prompt_vocabulary(self) -> bytes:
        """Its distinct tokens, as 64-bit integers."""
        return array("q", set(self.prompt)).tobytes()

    @cached_property
    def tile_names(self) -> dict[int, bytes]:
        """For each page of the prompt in which tiles begin, which they are."""
        names: dict[int, bytes] = {}
        for image in self.images:
            for tile, offset in enumerate(image.offsets):
                page = offset // PAGE_SIZE
                names[page] = names.get(page, b"") + image.hash + array("I", (tile, offset)).tobytes()
        return names

    def tokens(self, start: int, count: int) -> list[int]:
        """Up to `count`, from the prompt and then the output."""
        tokens = self.prompt[start : start + count]
        start = max(start - len(self.prompt), 0)
        return tokens + self.output[start : start + count - len(tokens)]

    def blocks(self) -> list[Block]:
        """One for each full page, less the last token: that must be computed, to give the next."""
        for start in range(len(self._blocks) * PAGE_SIZE, self.length - PAGE_SIZE, PAGE_SIZE):
            parent, tiles = self._blocks[-1] if start else None, self.tile_names.get(start // PAGE_SIZE, b"")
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
    """One request's share of a step. It has its own copy of the pages, since an abort may come mid-step."""

    request: Request
    tokens: list[int]
    start: int
    pages: list[int]
    samples: bool  # it reaches the request's last token, so the next one is due
    restores: Saved | None = None  # copied in from `start` on, in place of computing any tokens

    @property
    def is_in_prompt(self) -> bool:
        return self.start < len(self.request.prompt)


class Sampled(NamedTuple):
    token: int
    logprob: float | None = None
    alternatives: Sequence[tuple[int, float]] = ()


#: A request's next token, or its prompt if it exports that, or None for an error.
Outcome = Sampled | Saved | None


@dataclass(frozen=True)
class Update:
    request: Request
    outcome: Outcome
    finish: FinishReason | None
