"""The interface between models and the code that does their arithmetic."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple, Protocol

from torch import Tensor


class ImageRows(NamedTuple):
    """The tokens of a batch that stand for parts of images."""

    rows: Tensor  # [image tokens]
    embeddings: Tensor  # [image tokens, hidden_size]


@dataclass(frozen=True)
class Batch:
    """The new tokens of several sequences, laid end to end. The sequences that have just one come first."""

    tokens: Tensor  # [tokens]
    positions: Tensor  # [tokens], each within its sequence
    slots: Tensor  # [tokens], where in the cache each one's key and value go
    page_table: Tensor  # [sequences, most pages]; what lies past a sequence's last page means nothing
    first_rows: Tensor  # [sequences + 1], where each one's tokens begin
    logit_rows: Tensor  # the tokens that a next one is sampled after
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
    """An RMSNorm of each query and key head, ahead of the rotation."""

    weight: Tensor  # [heads + kv_heads, head_size]
    eps: float


PagedAttention = Callable[[Tensor, Tensor], Tensor]
"""Takes queries `[tokens, heads, head_size]` and one layer's cache; the result is shaped like the queries."""


class Kernels(Protocol):
    """A layer's cache is laid out as `cache.storage.allocate_cache` says."""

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
