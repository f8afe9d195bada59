"""What the scheduler gives the runner for one step."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from corral_worker.engine.request import Chunk, Request

Ints = NDArray[np.int64]


@dataclass(frozen=True)
class Decodes:
    """Requests that each run on the token that they last sampled, which the host may not have read yet."""

    requests: Sequence[Request]
    rows: Ints
    positions: Ints
    pages: Ints  # the one that each position is in


NO_DECODES = Decodes((), *np.zeros((3, 0), np.int64))


@dataclass
class Plan:
    """The decodes come first, then the chunks of one token, the longer ones, and those that have a hidden state."""

    chunks: list[Chunk]
    decodes: Decodes = NO_DECODES
    #: The requests that get a result, in that order.
    sampled: list[Request] = field(init=False)

    def __post_init__(self) -> None:
        self.chunks.sort(key=lambda chunk: (chunk.hidden_state is not None, len(chunk.tokens) > 1))
        self.sampled = [*self.decodes.requests, *(chunk.request for chunk in self.chunks if chunk.samples)]

    @property
    def tokens(self) -> int:
        return len(self.decodes.requests) + sum(len(chunk.tokens) for chunk in self.chunks)
