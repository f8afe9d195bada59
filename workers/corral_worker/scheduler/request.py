"""A request's state in the engine, and the messages about it."""

from dataclasses import dataclass, field
from random import Random
from typing import Literal

from corral_worker.scheduler.sampling import Sampling

FinishReason = Literal["stop", "length", "error"]


@dataclass(eq=False)
class Request:
    id: str
    prompt: list[int]
    max_new_tokens: int
    min_new_tokens: int = 0
    stop_tokens: frozenset[int] = frozenset()
    sampling: Sampling = field(default_factory=Sampling)
    # Drawn from once per token, so a seed gives the same draws however the request is scheduled.
    random: Random = field(default_factory=Random)

    output: list[int] = field(default_factory=list)
    pages: list[int] = field(default_factory=list)
    computed: int = 0  # leading tokens whose keys and values are in `pages`

    @property
    def length(self) -> int:
        return len(self.prompt) + len(self.output)

    def next_tokens(self, count: int) -> list[int]:
        """Up to `count` of the tokens that are not computed yet."""
        tokens = self.prompt[self.computed : self.computed + count]
        start = max(self.computed - len(self.prompt), 0)
        return tokens + self.output[start : start + count - len(tokens)]

    def append(self, token: int) -> FinishReason | None:
        self.output.append(token)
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


@dataclass(frozen=True)
class Update:
    """A request's next token. There is none if it finished with an error."""

    request: Request
    token: int | None
    finish: FinishReason | None
