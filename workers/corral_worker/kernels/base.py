"""The interface between models and kernels."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray
from torch import Tensor


class ImageRows(NamedTuple):
    """A batch's image placeholder tokens, and the embeddings that replace them."""

    rows: Tensor  # [image tokens]
    embeddings: Tensor  # [image tokens, hidden_size]


@dataclass(frozen=True)
class Batch:
    """The new tokens of several sequences, concatenated. Decodes (one new token) come before prefills."""

    tokens: Tensor  # [tokens]
    positions: Tensor  # [tokens], each token's position in its sequence
    slots: Tensor  # [tokens], the cache slot for each token's key and value
    page_table: Tensor  # [sequences, max pages]; entries past a sequence's last page are padding
    first_rows: Tensor  # [sequences + 1], the cumulative sum of query_lengths
    logit_rows: Tensor  # the rows to compute logits for
    query_lengths: list[int]  # new tokens of each sequence
    context_lengths: list[int]  # all tokens of each sequence, the new ones included
    images: ImageRows | None = None

    @property
    def decodes(self) -> int:
        return self.query_lengths.count(1)


class Rotation(NamedTuple):
    """Both `[tokens, 1, head_size]`. A head becomes `head * cos + head with its halves swapped * sin`."""

    cos: Tensor
    sin: Tensor


class HeadNorm(NamedTuple):
    """An RMSNorm of each query and key head, before the rotary embedding."""

    weight: Tensor  # [heads + kv_heads, head_size]
    eps: float


PagedAttention = Callable[[Tensor, Tensor], Tensor]
"""Takes queries `[tokens, heads, head_size]` and one layer's cache; the result is shaped like the queries."""


class Kernels(Protocol):
    """A layer's cache is laid out as `engine.kv_cache.allocate_cache` describes."""

    name: str

    def add_rms_norm(self, x: Tensor, residual: Tensor, weight: Tensor, eps: float) -> Tensor:
        """Add `x` to `residual` in place, and return the normalized sum."""

    def rotate_and_store(
        self, qkv: Tensor, norm: HeadNorm | None, rotation: Rotation, cache: Tensor, slots: Tensor
    ) -> Tensor:
        """Store rotated keys and plain values at `slots`, and return the rotated queries.

        `qkv` is `[tokens, heads + 2 * kv_heads, head_size]`, and may be overwritten.
        """

    def paged_attention(self, batch: Batch) -> PagedAttention:
        """Prepare causal attention for a batch once; every layer then calls the result."""

    def silu_and_multiply(self, x: Tensor) -> Tensor:
        """SiLU of the first half of each row, times its second half."""

    def draw(self, probs: Tensor, settings: NDArray[np.float64]) -> Tensor:
        """Apply top-k, top-p and min-p to each row, in that order, and draw a token from what is left.

        `settings` is `[4, rows]`: top-k (0 or less for none), top-p, min-p, and a random number below 1, at which the
        cumulative distribution is read. Tokens that tie with the last one kept are kept. `probs` may be overwritten.
        """
