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

    output: list[int] = field(default_factory=list)
    counts: Counter[int] = field(default_factory=Counter)  # of the output's tokens
    pages: list[int] = field(default_factory=list)
    computed: int = 0  # leading tokens whose keys and values are in `pages`
    cached_tokens: int = 0  # of the prompt, found in the prefix cache
    was_admitted: bool = False
    _blocks: list[Block] = field(default_factory=list)

    @property
    def length(self) -> int:
        return len(self.prompt) + len(self.output)

    @cached_property
    def prompt_vocabulary(self) -> bytes:
        """Its distinct tokens, as 64-bit integers."""
        return array("q", set(self.prompt)).tobytes()

    def tokens(self, start: int, count: int) -> list[int]:
        """Up to `count`, from the prompt and then the output."""
        tokens = self.prompt[start : start + count]
        start = max(start - len(self.prompt), 0)
        return tokens + self.output[start : start + count - len(tokens)]

    def blocks(self) -> list[Block]:
        """One for each full page, less the last token: that must be computed, to give the next."""
        for start in range(len(self._blocks) * PAGE_SIZE, self.length - PAGE_SIZE, PAGE_SIZE):
            self._blocks.append(Block.after(self._blocks[-1] if start else None, self.tokens(start, PAGE_SIZE)))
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


class Sampled(NamedTuple):
    token: int
    logprob: float | None = None
    alternatives: Sequence[tuple[int, float]] = ()


@dataclass(frozen=True)
class Update:
    """A request's next token. There is none if it finished with an error."""

    request: Request
    sampled: Sampled | None
    finish: FinishReason | None
